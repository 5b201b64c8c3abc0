#!/usr/bin/env bash
# Install the last commit in a new environment, as a wheel and from a git URL. With each, run the README's code and the
# commands, outside the checkout, through to a push to a local mock of the Hub.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
cp "$root"/tests/{manual,mock_hub,zoo}.py .
"$root/.venv/bin/pip" wheel --quiet --no-deps "git+file://$root"
"$root/.venv/bin/python" -m venv env
wheel=$(echo "$work_directory"/hf_dihcl-*.whl)
printf 'text;label\n3 4;a\n5 6;b\n3 7;a\n5 8;b\n' > rows.csv

env/bin/pip install --quiet "$wheel"
if env/bin/hf-dihcl train rows.csv --output_dir run 2> error.txt; then exit 1; fi
grep -qF "pip install 'hf-dihcl[train]'" error.txt

for package in "${wheel}[train]" "hf-dihcl[train] @ git+file://localhost$root"; do
    env/bin/pip install --quiet "$package"
    env/bin/python manual.py "$root/README.md"
    env/bin/hf-dihcl report out --output report.html
    grep -q "hf-dihcl report" report.html
    env/bin/python -c 'import transformers, zoo
zoo.build_bert(transformers.BertModel).save_pretrained("model")
zoo.build_tokenizer().save_pretrained("model")'
    env/bin/hf-dihcl train rows.csv --model_name_or_path model --max_steps 2 --output_dir run
    test -s run/model.safetensors -a -s run/_dihcl_report.html
    env/bin/hf-dihcl clean run --output clean.csv
    cmp rows.csv clean.csv
    env/bin/python -c 'import os, subprocess, sys, mock_hub
with mock_hub.mock_hub("hub") as variables:
    subprocess.run(sys.argv[1:], env=os.environ | variables, check=True)' \
        env/bin/hf-dihcl train rows.csv --model_name_or_path model --max_steps 2 --output_dir pushed \
        --push_to_hub --hub_model_id me/model
    test -s hub/me/model/model.safetensors -a -z "$(find hub -name '_dihcl*')"
    env/bin/pip uninstall --quiet --yes hf-dihcl
    rm -r out run pushed hub report.html clean.csv
done
