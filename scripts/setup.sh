#!/usr/bin/env bash
# Creates the virtual environment $VENV (default .venv) and installs jaxllm into it, with the extras named in $1.
# It uses the Python version in .python-version: $PYTHON if that is set, else an installed one, else one that uv fetches.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
version=$(<.python-version)

fail() {
    echo "$1" >&2
    exit 2
}

has_required_version() {
    "$1" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != sys.argv[1])' "$version" 2>/dev/null
}

create_with_installed_python() {
    local python
    export PYENV_VERSION=$version # a pyenv shim would otherwise follow the user's own choice
    for python in "python$version" python3; do
        has_required_version "$python" && "$python" -m venv "$venv" && return
    done
    return 1
}

create_with_uv() {
    local uv=uv
    if ! uv --version; then # a pyenv shim can exist without the program
        tools_directory=$(mktemp -d)
        trap 'rm -rf "$tools_directory"' EXIT
        # In this directory pyenv's python3 fails, if it lacks the version in .python-version.
        (cd / && python3 -m pip install --target "$tools_directory" uv) || return
        uv=$tools_directory/bin/uv
    fi
    "$uv" venv --allow-existing --seed --python "$version" "$venv"
}

if [[ -e $venv/bin/python || -L $venv/bin/python ]] && ! has_required_version "$venv/bin/python"; then
    fail "$venv does not have Python $version. Delete it and run this again."
elif [[ -x $venv/bin/pip ]]; then
    :
elif [[ -n ${PYTHON:-} ]]; then
    has_required_version "$PYTHON" || fail "jaxllm needs Python $version, which PYTHON=$PYTHON is not."
    "$PYTHON" -m venv "$venv"
else
    (create_with_installed_python) &>/dev/null || (create_with_uv) &>/dev/null ||
        fail "jaxllm needs Python $version and its venv module. Install it, as with 'uv python install $version' or 'pyenv install $version', and run this again."
fi

# uv installs several times faster than pip, but does not read which package index pip is configured with.
[[ -x $venv/bin/uv ]] || "$venv/bin/python" -m pip install --quiet uv
index_url=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null || true)}
"$venv/bin/uv" pip install --quiet --system-certs --compile-bytecode --python "$venv" \
    ${index_url:+--default-index "$index_url"} --constraint constraints.txt --editable ".${1:+[$1]}"
