# shellcheck shell=bash
# Sourced by the other scripts: moves to the repository, finds runsc and builds everything.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

if ! command -v cargo >/dev/null; then
    echo "$0: cargo is missing; install Rust 1.95 or later from https://rustup.rs" >&2
    exit 1
fi

RUNSNAP_RUNSC=$(scripts/get-runsc | tail -n 1)
export RUNSNAP_RUNSC
cargo build --release --locked --workspace --bins --examples
built=$(realpath "${CARGO_TARGET_DIR:-target}")/release

# Sandboxes need root. Building does not, so only what starts them goes through sudo.
as_root=(env)
((EUID == 0)) || as_root=(sudo "--preserve-env=RUNSNAP_RUNSC,RUNSNAP_OLD_GLIBC,RUNSNAP_S3_TOOLS,RUNSNAP_CLOUD_TOOLS,RUNSNAP_CLUSTER_TOOLS,RUNSNAP_FAULTS,RUNSNAP_FAULT_KIND,RUNSNAP_FAULT_SEED,RUNSNAP_CYCLES,RUNSNAP_PYTHON,RUNSNAP_LIBCUDAS,LD_LIBRARY_PATH" env)
export built as_root
