#!/bin/sh
# Downloads spaCy's English model and WordNet to the per-user cache: from upstream, or else from
# conda-forge and Debian. Needs no root. Usage: fetch_resources.sh PYTHON
set -u
python=$1
cache_directory=$("$python" -c 'from negaposi_recipe.utils.filesystem import *; print(get_cache_directory())') || exit 1
temporary_directory=$(mktemp -d "$cache_directory/.fetch.XXXXXX") || exit 1
trap 'rm -rf "$temporary_directory"' EXIT

# The package's own lookup, which tries upstream.
find_resource() { "$python" -c "from negaposi_recipe.nlp.resources import *; $1" 2>"$temporary_directory/stderr"; }
print_error() { tail -n 1 "$temporary_directory/stderr" | cut -d ' ' -f 2- >&2; }

install_from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" create --yes --quiet --no-deps --prefix "$temporary_directory/env" --override-channels --channel conda-forge \
            spacy-model-en_core_web_sm=3.8.0 >/dev/null &&
        cp -RL "$(find "$temporary_directory/env" -type d -name en_core_web_sm-3.8.0 | head -n 1)" "$temporary_directory/model" &&
        mv "$temporary_directory/model" "$cache_directory/en_core_web_sm"
}

install_from_debian() {
    # Use separate package lists, to leave the system's unchanged.
    set -- -qq -o "Dir::State::Lists=$temporary_directory/lists" -o "Dir::Cache=$temporary_directory" -o "APT::Sandbox::User=$(id -un)"
    command -v apt-get >/dev/null && mkdir -p "$temporary_directory/lists/partial" || return 1
    apt-get "$@" update >/dev/null 2>&1 # some of a machine's other sources may be unreachable
    (cd "$temporary_directory" && apt-get "$@" download wordnet-base && dpkg -x wordnet-base_*.deb package) &&
        mv "$temporary_directory/package/usr/share/wordnet" "$cache_directory/wordnet"
}

find_resource 'find_spacy_model(SPACY_MODEL)' || install_from_conda_forge || print_error
find_resource 'find_wordnet(None)' || install_from_debian || print_error
