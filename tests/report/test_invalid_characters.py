"""Surrogates and control characters in the user's text give a page that saves, with well-formed figures."""

import base64
import os
import re
import sys
from xml.etree import ElementTree

import pytest
from transformers import PreTrainedConfig

from hf_dihcl.report import build_report
from hf_dihcl.report.run import read_run
from toys import Net, build_dataset, build_syllabus_trainer, train_trainer

INVALID_TEXT = "a\udc80b\ud83dc\x00d\x1be\x7ff\uffff猫🐈"
EXPECTED_TEXT = "a�b�c�d�e�f�猫🐈"


def save_and_read_page(report, tmp_path):
    return report.save(tmp_path / "page.html").read_text(encoding="utf-8")


def parse_figure_text(page):
    figures = re.findall(r'svg\+xml;base64,([^"]+)', page)
    return [text for figure in figures for text in ElementTree.fromstring(base64.b64decode(figure)).itertext()]


def test_invalid_characters_in_rows_and_class_names_are_replaced(tmp_path):
    model, rows = Net(), build_dataset().to_list()
    model.config = PreTrainedConfig(id2label={0: INVALID_TEXT, 1: "\x07", 2: "valid"})
    train_trainer(tmp_path, model=model)
    dataset = [{"labels": row["labels"], "text": f"row {INVALID_TEXT}"} for row in rows]
    page = save_and_read_page(build_report(tmp_path, dataset), tmp_path)
    assert f"<q>row {EXPECTED_TEXT}</q>" in page and f"<b>{EXPECTED_TEXT}</b>" in page
    assert {EXPECTED_TEXT, "�", "valid"} <= set(parse_figure_text(page))


def test_invalid_characters_in_task_names_are_replaced(tmp_path, monkeypatch):
    build_syllabus_trainer(tmp_path).train()
    run = read_run(tmp_path)
    run.task_names[0] = run.target_task = INVALID_TEXT
    monkeypatch.setattr("hf_dihcl.report.page.read_run", lambda path: run)
    page = save_and_read_page(build_report(tmp_path), tmp_path)
    assert f"<td>{EXPECTED_TEXT}</td>" in page and f"Target task: {EXPECTED_TEXT}" in page
    assert EXPECTED_TEXT in parse_figure_text(page)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that allows any bytes in a name")
def test_invalid_characters_in_the_directory_name_are_replaced(tmp_path):
    train_trainer(tmp_path / "run")
    output_directory = (tmp_path / "run").rename(tmp_path / os.fsdecode(b"caf\xe9\x1b"))
    assert "Hardness report: caf��</h1>" in save_and_read_page(build_report(output_directory), tmp_path)
