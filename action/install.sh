#!/usr/bin/env bash
# Builds the program from the action's own sources, unless the cache had it. With `key`, only names those sources.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "${1:-}" = key ]; then
  sources() { find . \( -name target -o -name .git -o -name __pycache__ \) -prune -o -type f -print0; }
  # A program that was linked on one system may not start on an older one.
  key=$({ ldd --version 2>&1 | sed -n 1p; sources | sort -z | xargs -0 sha256sum; } | sha256sum | cut -c1-32)
  echo "key=$key" >>"$GITHUB_OUTPUT"
  exit
fi

root="$RUNNER_TEMP/dsconform-program"
if [ ! -x "$root/bin/dsconform" ]; then
  version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
  if command -v rustup >/dev/null; then
    rustup toolchain install "$version" --profile minimal --no-self-update
    export RUSTUP_TOOLCHAIN="$version"
  fi
  cargo install --locked --path . --root "$root" --target-dir "$RUNNER_TEMP/dsconform-build"
  # Cargo installs only the program. The emulated GPU's library exists on Linux.
  runtime="$RUNNER_TEMP/dsconform-build/release/deps/libdsconform_runtime.so"
  if [ -e "$runtime" ]; then install -D --target-directory "$root/lib" "$runtime"; fi
fi
echo "$root/bin" >>"$GITHUB_PATH"
