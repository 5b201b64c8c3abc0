"""A classifier's last layer computes only the first token, where nothing reads the others."""

import peft
import pytest
import torch
import transformers as hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy

from hf_dihcl.sampling import cost_model
from layered_models import LENGTHS, build_model, build_rows, compare_with_trainer

BATCH_SIZE = len(LENGTHS)


@pytest.fixture(autouse=True)
def remove_module_costs(monkeypatch):
    monkeypatch.setattr(cost_model, "CPU_OVERHEADS", cost_model.DeviceOverheads(1, 0, 0, 1))
    monkeypatch.setattr("hf_dihcl.trainers.padding_trimmer.MAX_GROUP_COUNT", 1)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected_count"),
    [
        ("bert", {}, 4),  # all but the keys and the values
        ("modernbert", {}, 3),  # its queries share their module with those
        ("modernbert", {"classifier_pooling": "mean"}, 0),
        ("albert", {"embedding_size": 8}, 0),  # its last layer is also its first
        ("llama", {}, 0),
    ],
)
def test_trimmed_classifier_gives_trainers_gradient(tmp_path, model_type, settings, expected_count):
    sizes = compare_with_trainer(tmp_path, lambda: build_model(model_type, **settings))
    assert sizes.count(BATCH_SIZE) == expected_count


@pytest.mark.parametrize(("model_type", "expected_count"), [("vit", 4), ("dinov2", 0)])
def test_image_classifier_is_trimmed_unless_it_pools_its_patches(tmp_path, model_type, expected_count):
    rows = [{"pixel_values": x, "labels": i % 3} for i, x in enumerate(torch.randn(3 * BATCH_SIZE, 3, 8, 8))]
    sizes = compare_with_trainer(
        tmp_path, lambda: build_model(model_type, hf.AutoModelForImageClassification, image_size=8, patch_size=4), rows
    )
    assert sizes.count(BATCH_SIZE) == expected_count


def test_decoder_whose_first_rows_have_one_token_is_not_trimmed(tmp_path):
    rows = [{"input_ids": [5], "labels": 1}] * 2 * BATCH_SIZE + build_rows()
    assert BATCH_SIZE not in compare_with_trainer(tmp_path, lambda: build_model("llama"), rows)


@pytest.mark.parametrize("source", ["hook", "hidden_states", "replaced_forward"])
def test_loss_that_reads_the_second_token_keeps_it(tmp_path, source):
    states = []

    def build():
        model = build_model(output_hidden_states=source == "hidden_states")

        def run_model(input_ids, attention_mask, labels=None):
            outputs = model.bert(input_ids, attention_mask)
            states.append(outputs[0])
            return hf.modeling_outputs.SequenceClassifierOutput(logits=model.classifier(outputs[1]))

        if source == "hook":
            model.bert.encoder.register_forward_hook(lambda module, args, output: states.append(output[0]))
        elif source == "replaced_forward":
            model.forward = run_model
        return model

    def compute_loss(outputs, labels, num_items_in_batch=None):
        return cross_entropy(outputs.logits + (outputs.hidden_states or states)[-1][:, 1, :3], labels)

    assert BATCH_SIZE not in compare_with_trainer(tmp_path, build, loss_func=compute_loss)


def build_full_rows(width):
    ids = torch.randint(3, 20, (3 * BATCH_SIZE, width), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": each, "labels": each[0] % 3} for each in ids]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("big_bird", {"block_size": 4, "num_random_blocks": 1}),
        ("reformer", {"attn_layers": ["local"] * 2, "axial_pos_embds": False, "local_attn_chunk_length": 4}),
    ],
)
def test_model_that_a_check_would_change_is_not_checked(tmp_path, model_type, settings):
    sizes = compare_with_trainer(tmp_path, lambda: build_model(model_type, **settings), build_full_rows(64))
    assert BATCH_SIZE not in sizes


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bert"])
def test_prefix_tuning_gives_trainers_gradient(tmp_path, model_type):
    def build():
        config = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
        return peft.get_peft_model(build_model(model_type), config)

    assert BATCH_SIZE not in compare_with_trainer(tmp_path, build, build_full_rows(5))


def test_module_that_is_recomputed_in_the_backward_pass_is_not_trimmed(tmp_path):
    def build():
        model = build_model()
        layer = model.bert.encoder.layer[-1]
        layer.intermediate = checkpoint_wrapper(layer.intermediate)
        return model

    assert BATCH_SIZE not in compare_with_trainer(tmp_path, build)
