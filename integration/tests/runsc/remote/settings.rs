//! The clouds' settings as people write them, against MinIO over TLS, Azurite and fake-gcs-server. Each command
//! starts from an empty environment, in which every metadata service is a listener of the test's own.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;

use runsnap_integration::{Daemon, Sandbox, files_in, free_port};

use super::*;

const AZURE_KEY: &str = "aGlkZGVuLWtleS1vZi10aGUtdGVzdA==";

struct Host {
    testbed: Testbed,
    metadata: TcpListener,
}

type Variables<'a> = &'a [(&'a str, &'a str)];

fn tool(name: &str) -> Command {
    let mut command =
        Command::new(Path::new(&std::env::var_os("RUNSNAP_CLOUD_TOOLS").expect("use scripts/test")).join(name));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command
}

fn rclone_mkdir() -> Command {
    let mut command = Command::new(Path::new(&std::env::var_os("RUNSNAP_S3_TOOLS").unwrap()).join("rclone"));
    command.env_clear().args(["--config=/dev/null", "mkdir"]);
    command
}

impl Host {
    fn new() -> Self {
        let metadata = TcpListener::bind("127.0.0.1:0").unwrap();
        metadata.set_nonblocking(true).unwrap();
        Self { testbed: testbed(), metadata }
    }

    fn text(&self, name: &str) -> String {
        self.testbed.path(name).display().to_string()
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.testbed.path(name).parent().unwrap())
            .and_then(|()| fs::write(self.testbed.path(name), text))
            .unwrap();
    }

    /// A later variable replaces an earlier one.
    fn command(&self, verb: &str, variables: &[Variables]) -> Command {
        let (model, address) =
            (self.testbed.command(Tool::Runsnap, verb), self.metadata.local_addr().unwrap().to_string());
        let mut command = Command::new(model.get_program());
        command.args(model.get_args()).env_clear().envs(model.get_envs().map(|(name, value)| (name, value.unwrap())));
        command
            .env("HOME", self.text("home"))
            .env("PATH", self.text("bin") + ":/usr/bin:/bin")
            .env("RUNSNAP_STALL_SECONDS", "20");
        for name in [
            "AWS_METADATA_ENDPOINT",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "AZURE_MSI_ENDPOINT",
        ] {
            command.env(name, format!("http://{address}"));
        }
        command.env("GCE_METADATA_HOST", &address).env("GCE_METADATA_IP", &address).envs(variables.concat());
        command
    }

    fn inspect(&self, url: &str, variables: &[Variables]) -> Command {
        let mut command = self.command("inspect", variables);
        command.arg(url);
        command
    }

    #[track_caller]
    fn refuses(&self, url: &str, variables: &[Variables], words: &[&str]) {
        let message = fails(&mut self.inspect(url, variables), 128, words);
        assert!(!message.contains("hidden") && !message.contains(AZURE_KEY), "{message}");
    }

    /// Pushes a snapshot, pulls it, and restores it from the URL.
    fn round_trip(&self, url: &str, variables: &[Variables]) -> Sandbox<'_> {
        let (mut original, [snapshot, copy]) =
            (start(&self.testbed, "--dense 20"), ["snapshot", "far/copy"].map(|name| self.testbed.path(name)));
        let expected = original.confirm("check").unwrap();
        original.snapshot(&snapshot, &[]).unwrap();
        succeed(self.command("push", variables).arg(&snapshot).arg(url)).unwrap();
        succeed(self.command("pull", variables).arg(url).arg(&copy)).unwrap();
        assert_eq!(files_in(&copy).len(), files_in(&snapshot).len());
        self.restores(url, variables, &original.bundle, &expected)
    }

    fn restores(&self, url: &str, variables: &[Variables], bundle: &Path, expected: &str) -> Sandbox<'_> {
        let mut restore = self.command("restore", variables);
        let mut clone = self
            .testbed
            .launch_command(restore.args(["--detach", "--image-path", url]), bundle)
            .unwrap()
            .launched()
            .unwrap();
        assert_eq!(clone.confirm("check").unwrap(), expected);
        clone
    }

    fn install(&self, name: &str, script: &str) -> PathBuf {
        let path = self.testbed.path("bin").join(name);
        fs::create_dir_all(self.testbed.path("bin")).unwrap();
        write_script(&path, script);
        path
    }

    fn serve(&self, command: &mut Command, port: u16) -> Daemon {
        let server =
            Daemon::start(command.current_dir(self.testbed.path("")), &self.testbed.path("server.log")).unwrap();
        eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    }

    /// Its authority is in `ca.pem`.
    fn minio(&self) -> (Daemon, String) {
        let script = "mkdir -p certs data; new='req -newkey rsa:2048 -nodes -x509 -days 1'
            openssl $new -subj /CN=authority -keyout ca.key -out ca.pem
            openssl $new -subj /CN=server -keyout certs/private.key -out certs/public.crt -CA ca.pem -CAkey ca.key \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        succeed(Command::new("sh").args(["-ec", script]).current_dir(self.testbed.path(""))).unwrap();
        let (mut minio, port) = (tool("minio"), free_port());
        minio.args(["server", "data", "--quiet", "--certs-dir=certs", &format!("--address=127.0.0.1:{port}")]);
        minio.envs([
            ("MINIO_ROOT_USER", S3::KEY),
            ("MINIO_ROOT_PASSWORD", S3::SECRET),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        let (server, endpoint) =
            (self.serve(minio.env("HOME", self.text("")), port), format!("https://127.0.0.1:{port}"));
        let mut mkdir = rclone_mkdir();
        mkdir.args([
            ":s3:bucket",
            "--s3-provider=Minio",
            "--s3-endpoint",
            &endpoint,
            "--ca-cert",
            &self.text("ca.pem"),
        ]);
        mkdir.args(["--s3-access-key-id", S3::KEY, "--s3-secret-access-key", S3::SECRET]);
        eventually("MinIO has made the bucket", || succeed(&mut mkdir).is_ok());
        (server, endpoint)
    }
}

#[test]
fn amazons_variables_profiles_and_certificates_work_or_are_named() {
    let (host, url) = (Host::new(), "s3://bucket/one");
    let ((_minio, endpoint), authority) = (host.minio(), host.text("ca.pem"));
    let keys: Variables = &[
        ("AWS_ACCESS_KEY_ID", S3::KEY),
        ("AWS_SECRET_ACCESS_KEY", S3::SECRET),
        ("AWS_ENDPOINT_URL", &endpoint),
        ("AWS_REGION", "us-east-1"),
    ];
    let trusted: Variables = &[("AWS_CA_BUNDLE", &authority)];
    let mut clone = host.round_trip(url, &[keys, trusted]);
    for (name, value) in [keys, trusted].concat() {
        for untidy in [format!("{value}\r"), format!(" {value} \n")] {
            succeed(&mut host.inspect(url, &[keys, trusted, &[(name, &untidy)]])).unwrap();
        }
        host.refuses(url, &[keys, trusted, &[(name, &format!("\"{value}\""))]], &[name]);
    }
    for (name, value) in [
        ("AWS_ENDPOINT_URL", &endpoint["https://".len()..]),
        ("AWS_ENDPOINT_URL", "localhost:9000"),
        ("AWS_ENDPOINT_URL", "https://"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1/<bucket>"),
        ("AWS_REGION", "us east/1"),
        ("AWS_SESSION_TOKEN", "hidden\nhalf"),
        ("AWS_ACCESS_KEY_ID", "\u{feff}hidden"),
        ("AWS_CA_BUNDLE", "/nowhere"),
        ("AWS_CA_BUNDLE", "/etc/passwd"),
        ("AWS_PROFILE", "nobody"),
    ] {
        host.refuses(url, &[keys, trusted, &[(name, value)]], &[name]);
    }
    host.refuses(url, &[keys, trusted, &[("AWS_SESSION_TOKEN", "hidden-token\n")]], &["credentials were refused"]);
    host.refuses(url, &[keys], &["certificate", "is not trusted", "AWS_CA_BUNDLE"]);
    host.refuses(url, &[keys, &[("SSL_CERT_FILE", "/nowhere")]], &["SSL_CERT_FILE is"]);
    host.refuses(url, &[keys, &[("SSL_CERT_DIR", "/nowhere")]], &["no CA certificates"]);
    host.refuses(url, &[keys, trusted, &[("AWS_ENDPOINT_URL", "https://127.0.0.1:1")]], &["Connection refused"]);
    succeed(&mut host.inspect(url, &[keys, &[("SSL_CERT_FILE", &authority)]])).unwrap();

    let answer = serde_json::json!({"Version": 1, "AccessKeyId": S3::KEY, "SecretAccessKey": S3::SECRET});
    let program = host.install("keys", &format!("echo '{answer}'"));
    let place = format!("ca_bundle = {authority}\nendpoint_url = {endpoint}\n");
    let config = format!(
        "[default]\n{place}[profile program]\nca_bundle = {authority}\nservices = own\ncredential_process = {}\n\
         [services own]\ns3 =\n  endpoint_url = {endpoint}\n[profile broken]\n{place}credential_process = /bin/false\n",
        program.display()
    );
    host.write("home/.aws/config", &config.replace('\n', "\r\n"));
    host.write(
        "home/.aws/credentials",
        &format!("[default]\naws_access_key_id={}\naws_secret_access_key = {}\n", S3::KEY, S3::SECRET),
    );
    succeed(&mut host.inspect(url, &[])).unwrap();
    let expected = clone.confirm("check").unwrap();
    host.restores(url, &[&[("AWS_PROFILE", "program\r")]], &clone.bundle, &expected);
    host.refuses(url, &[&[("AWS_PROFILE", "broken")]], &["profile \"broken\" gives no credentials"]);
    host.write("home/.aws/credentials", "[default]\nhidden");
    host.refuses(url, &[], &[".aws/credentials"]);
    succeed(&mut host.inspect(url, &[keys, trusted])).unwrap();
}

#[test]
fn azures_own_names_and_connection_string_work_on_a_host_without_certificates() {
    let (host, port, url) = (Host::new(), free_port(), "az://container/one");
    let mut azurite = tool("azurite-blob");
    azurite.args([
        "--disableTelemetry",
        "--skipApiVersionCheck",
        "--inMemoryPersistence",
        "--silent",
        "--blobHost=127.0.0.1",
    ]);
    let _azurite = host
        .serve(azurite.arg(format!("--blobPort={port}")).env("AZURITE_ACCOUNTS", format!("tester:{AZURE_KEY}")), port);
    let endpoint = format!("http://127.0.0.1:{port}/tester");
    let mut rclone = rclone_mkdir();
    rclone.args([":azureblob:container", "--azureblob-account=tester"]);
    succeed(rclone.args([format!("--azureblob-key={AZURE_KEY}"), format!("--azureblob-endpoint={endpoint}")])).unwrap();

    let connection =
        format!("DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={AZURE_KEY};BlobEndpoint={endpoint};\r");
    let bare: Variables = &[("SSL_CERT_FILE", "/nowhere"), ("SSL_CERT_DIR", "/nowhere")];
    host.round_trip(url, &[bare, &[("AZURE_STORAGE_CONNECTION_STRING", &connection)]]);
    let names: Variables = &[
        ("AZURE_STORAGE_ACCOUNT", "tester"),
        ("AZURE_STORAGE_KEY", AZURE_KEY),
        ("AZURE_STORAGE_SERVICE_ENDPOINT", &endpoint),
    ];
    succeed(&mut host.inspect(url, &[names])).unwrap();
    succeed(&mut host.inspect(
        url,
        &[&[
            ("AZURE_STORAGE_ACCOUNT_NAME", "tester"),
            ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY),
            ("AZURE_ENDPOINT", &endpoint),
        ]],
    ))
    .unwrap();
    host.refuses(url, &[names, &[("AZURE_STORAGE_KEY", "aGlkZGVu")]], &["credentials were refused"]);
    for (name, value) in [
        ("AZURE_STORAGE_ACCOUNT", "te ster"),
        ("AZURE_STORAGE_SERVICE_ENDPOINT", "127.0.0.1:1"),
        ("AZURE_STORAGE_CONNECTION_STRING", "DefaultEndpointsProtocol=https"),
        ("AZURE_STORAGE_CONNECTION_STRING", "hidden"),
    ] {
        host.refuses(url, &[names, &[(name, value)]], &[name]);
    }
}

/// The emulator takes no upload by the XML API, so it gets the snapshot as a directory at its start.
#[test]
fn googles_emulator_serves_a_pull_and_a_restore() {
    let (host, port, url) = (Host::new(), free_port(), "gs://bucket/one");
    let (mut original, copy) = (start(&host.testbed, "--dense 20"), host.testbed.path("copy"));
    let expected = original.confirm("check").unwrap();
    original.snapshot(&host.testbed.path("data/bucket/one"), &[]).unwrap();
    let mut emulator = tool("fake-gcs-server");
    emulator.args(["-backend=memory", "-data=data", "-scheme=http", "-host=127.0.0.1", "-public-host=127.0.0.1"]);
    let _emulator = host.serve(emulator.arg(format!("-port={port}")), port);
    let endpoint = format!("http://127.0.0.1:{port}\r");
    let google: Variables = &[("CLOUDSDK_AUTH_ACCESS_TOKEN", "hidden-token"), ("GOOGLE_BASE_URL", &endpoint)];

    succeed(host.command("pull", &[google]).arg(url).arg(&copy)).unwrap();
    host.testbed.report("verify", &copy).unwrap();
    host.restores(url, &[google], &original.bundle, &expected);
    host.refuses("gs://bucket/two", &[google], &["is not a snapshot"]);
    fails(host.command("push", &[google]).arg(&copy).arg("gs://bucket/two"), 128, &["gs://bucket/two", "400"]);
}

#[test]
fn tokens_from_the_clouds_own_programs_reach_the_server() {
    let (host, server) = (Host::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://{}", server.local_addr().unwrap());
    host.install(
        "az",
        r#"echo '{"accessToken": "hidden-token", "tokenType": "Bearer", "expiresOn": "2999-01-01 00:00:00.000000"}'"#,
    );
    let azure: Variables = &[
        ("AZURE_STORAGE_ACCOUNT", "tester"),
        ("AZURE_STORAGE_AUTH_MODE", "login"),
        ("AZURE_STORAGE_SERVICE_ENDPOINT", &endpoint),
    ];
    let google: Variables = &[("CLOUDSDK_AUTH_ACCESS_TOKEN", "hidden-token\n"), ("GOOGLE_BASE_URL", &endpoint)];
    // It denies a request without the token, and otherwise has nothing.
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let lines = std::io::BufRead::lines(std::io::BufReader::new(&client)).map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let status = if head.iter().any(|line| line.ends_with(": Bearer hidden-token")) { 404 } else { 403 };
            let _ = std::io::Write::write_all(
                &mut client,
                format!("HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").as_bytes(),
            );
        }
    });
    host.refuses("az://container/one", &[azure], &["is not a snapshot"]);
    host.refuses("gs://bucket/one", &[google], &["is not a snapshot"]);
    host.refuses("gs://bucket/one", &[google, &[("GOOGLE_BASE_URL", "127.0.0.1:1")]], &["GOOGLE_BASE_URL"]);
    host.install("az", "exit 1");
    host.refuses("az://container/one", &[azure], &["az login"]);
}

#[test]
fn no_route_asks_a_metadata_service_unless_that_is_allowed() {
    let (host, closed) = (Host::new(), "http://127.0.0.1:1");
    let role = format!("role_arn = arn:aws:iam::123456789012:role/any\nendpoint_url = {closed}\ncredential_source");
    host.write(
        "home/.aws/config",
        &format!("[profile instance]\n{role} = Ec2InstanceMetadata\n[profile task]\n{role} = EcsContainer\n"),
    );
    let servers: Variables = &[
        ("AWS_ENDPOINT_URL", closed),
        ("GOOGLE_BASE_URL", closed),
        ("AZURE_STORAGE_ENDPOINT", closed),
        ("AZURE_STORAGE_ACCOUNT", "tester"),
    ];
    let routes: [(&str, Variables); 7] = [
        ("s3://b/x", &[]),
        ("s3://b/x", &[("AWS_PROFILE", "instance")]),
        ("s3://b/x", &[("AWS_PROFILE", "task")]),
        ("gs://b/x", &[]),
        ("az://b/x", &[("AZURE_STORAGE_KEY", " ")]),
        ("az://b/x", &[("AZURE_STORAGE_KEY", AZURE_KEY), ("AZURE_CREDENTIAL_TYPE", "managed_identity")]),
        ("az://b/x", &[("AZURE_CLIENT_ID", "any"), ("AZURE_USE_AZURE_CLI", "false")]),
    ];
    for (url, variables) in routes {
        host.refuses(url, &[servers, variables], &["RUNSNAP_INSTANCE_METADATA=true"]);
        assert!(host.metadata.accept().is_err(), "{variables:?}");
    }
    for (url, variables) in routes {
        let allowed: Variables = &[("RUNSNAP_INSTANCE_METADATA", "true")];
        let mut command =
            host.inspect(url, &[servers, variables, allowed]).stderr(std::process::Stdio::null()).spawn().unwrap();
        eventually(&format!("{url} {variables:?} asks"), || host.metadata.accept().is_ok());
        command.kill().and_then(|()| command.wait()).unwrap();
        while host.metadata.accept().is_ok() {}
    }
}
