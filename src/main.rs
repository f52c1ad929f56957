fn main() -> std::process::ExitCode {
    runsnap::main().into()
}
