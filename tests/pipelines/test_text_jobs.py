import json

import numpy as np
import pytest
import transformers as hf
from sklearn.metrics import f1_score, r2_score

from hf_dihcl.data.arguments import DataArguments
from hf_dihcl.data.loading import load_training_data
from hf_dihcl.pipelines import language_model, metrics
from hf_dihcl.pipelines.arguments import ModelArguments
from hf_dihcl.pipelines.preparation import prepare_job
from zoo import build_bert, build_gpt2, build_tokenizer


def prepare_rows(tmp_path, model, rows, name="rows.jsonl", train_val_split=0, **model_flags):
    model.save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    data_args = DataArguments(str(tmp_path / name), train_val_split=train_val_split)
    model_args, args = (
        ModelArguments(str(tmp_path / "model"), **model_flags),
        hf.TrainingArguments(tmp_path, use_cpu=True),
    )
    return prepare_job(load_training_data(data_args), data_args, model_args, args)


@pytest.mark.parametrize(
    ("stored_names", "labels", "class_names", "ids"),
    [
        (["POSITIVE", "NEGATIVE"], ["negative", "positive"], ["POSITIVE", "NEGATIVE"], [1, 0]),
        (["c", "b", "a"], ["a", "c"], ["c", "b", "a"], [2, 0]),
        (["c", "b", "a"], ["a", "c", "new"], ["c", "new", "a"], [2, 0, 1]),
        (["e", "d", "c", "b", "a"], ["a", "c"], ["a", "c"], [0, 1]),
    ],
)
def test_checkpoint_keeps_its_label_order(tmp_path, stored_names, labels, class_names, ids):
    model = build_bert(hf.BertForSequenceClassification, id2label=dict(enumerate(stored_names)))
    job = prepare_rows(tmp_path, model, [{"text": "3", "label": label} for label in labels])
    assert job.build_model().config.id2label == dict(enumerate(class_names))
    assert list(job.datasets["train"]["labels"]) == ids


def test_both_texts_of_a_pair_are_tokenized(tmp_path):
    rows = [{"text": "3 4", "text_pair": str(token), "label": token} for token in (5, 6)]
    job = prepare_rows(tmp_path, build_bert(hf.BertModel), rows)
    assert list(job.datasets["train"]["input_ids"]) == [[3, 4, 5], [3, 4, 6]]


def test_each_document_ends_in_one_end_token_and_blocks_name_their_rows(tmp_path):
    job = prepare_rows(
        tmp_path, build_gpt2(), [{"text": text} for text in ("3\n4 5", "", "6 7 2", "8 9 3")], block_size=5
    )
    assert list(job.datasets["train"]["input_ids"]) == [[3, 4, 5, 2, 6], [7, 2, 8, 9, 3]]
    record = job.data.build_source_record()
    assert (record.row_numbers, record.end_row_numbers) == ([1, 3], [3, 4])


def test_one_long_line_is_cut_into_blocks_and_its_end_is_held_out(tmp_path):
    tokens = [3 + index % 7 for index in range(60_000)]
    text = " ".join(map(str, tokens))
    assert len(language_model.PIECE_PATTERN.findall(text)) > 1
    job = prepare_rows(tmp_path, build_gpt2(), text, "book.txt", None, block_size=100)
    actual = {name: np.concatenate(rows[:]["input_ids"]).tolist() for name, rows in job.datasets.items()}
    assert actual == {"train": tokens[:51_000], "validation": tokens[51_000:]}


def test_only_completions_are_targets(tmp_path):
    rows = [{"prompt": "3 4", "completion": "5"}, {"prompt": "3 4 5 6 7", "completion": "8"}]
    job = prepare_rows(tmp_path, build_gpt2(), rows, max_seq_length=5)
    assert job.datasets["train"][:] == {"input_ids": [[3, 4, 5, 2]], "labels": [[-100, -100, 5, 2]]}
    assert dict(job.data.summarize())["Left out"].endswith("row 2")


def test_metrics_match_independent_values():
    outputs, targets = np.random.default_rng(0).normal(size=(2, 30, 4))
    actual = metrics.LabelSetScores.compute_metrics(hf.EvalPrediction(outputs, (targets > 0).astype(float)))
    assert actual["f1"] == pytest.approx(f1_score(targets > 0, outputs > 0, average="micro"))
    actual = metrics.RegressionScores.compute_metrics(hf.EvalPrediction(outputs[:, :1], targets[:, 0]))
    assert actual["r2"] == pytest.approx(r2_score(targets[:, 0], outputs[:, 0]))
    prediction = hf.EvalPrediction(np.array([[9, 5, 9, 9]]), np.array([[-100, -100, 5, 2]]))
    assert metrics.TokenAccuracy.compute_metrics(prediction) == {"token_accuracy": 0.5}
