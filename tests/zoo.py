"""Tiny transformers models for each task type, each with eight rows and a function that counts a row's loss terms."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

ROW_COUNT = 8
SMALL_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}


def collate_rows(rows):
    batch = {}
    for name in rows[0]:
        values = [torch.as_tensor(row[name]) for row in rows]
        is_variable_length = values[0].ndim == 1
        batch[name] = (
            pad_sequence(values, True, -100 if name == "labels" else 0) if is_variable_length else torch.stack(values)
        )
    if "input_ids" in batch:
        batch["attention_mask"] = batch["input_ids"].ne(0).long()
    return batch


def build_text_rows(build_labels, row_count=ROW_COUNT):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(3, 20, (4 + row % 5,), generator=generator).tolist() for row in range(row_count)]
    return [{"input_ids": ids, "labels": build_labels(ids)} for ids in texts]


def build_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(20)}, unk_token="1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0", eos_token="2")


def build_bert(model_class, **settings):
    return model_class(hf.BertConfig(vocab_size=20, **SMALL_SIZES, **NO_DROPOUT, **settings))


def build_gpt2(initializer_range=0.3):
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.GPT2Config(
        vocab_size=20, n_embd=16, n_layer=1, n_head=2, initializer_range=initializer_range, **dropouts
    )
    return hf.GPT2LMHeadModel(config)


def build_llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, initializer_range=0.3, use_cache=False, **SMALL_SIZES))


def build_t5():
    special_token_ids = {"decoder_start_token_id": 0, "pad_token_id": 0}
    config = hf.T5Config(
        vocab_size=20, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0, **special_token_ids
    )
    return hf.T5ForConditionalGeneration(config)


def count_labels(row):
    return int(torch.as_tensor(row["labels"]).ne(-100).sum())


def count_shifted_labels(row):
    return count_labels({"labels": row["labels"][1:]})


def build_sequence_case(build_labels, **settings):
    return build_bert(hf.BertForSequenceClassification, **settings), build_text_rows(build_labels), None


def build_answer_span_case():
    rows = [
        {"input_ids": (row["input_ids"] * 2)[:8], "start_positions": i % 3, "end_positions": 3 + i % 4}
        for i, row in enumerate(build_text_rows(len))
    ]
    return build_bert(hf.BertForQuestionAnswering), rows, None


def build_multiple_choice_case():
    rows = [{"input_ids": torch.randint(1, 20, (3, 5)), "labels": row % 3} for row in range(ROW_COUNT)]
    return build_bert(hf.BertForMultipleChoice), rows, None


def build_image_case():
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SMALL_SIZES, **NO_DROPOUT)
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": row % 3} for row in range(ROW_COUNT)]
    return hf.ViTForImageClassification(config), rows, None


def build_segmentation_case(class_count):
    encoder_settings = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [3], "strides": [2]}
    encoder_settings |= {
        "num_encoder_blocks": 1,
        "num_attention_heads": [1],
        "mlp_ratios": [1],
        "decoder_hidden_size": 8,
    }
    config = hf.SegformerConfig(
        num_labels=class_count, classifier_dropout_prob=0.0, drop_path_rate=0.0, **encoder_settings, **NO_DROPOUT
    )
    model = hf.SegformerForSemanticSegmentation(config)
    model.decode_head.batch_norm = torch.nn.Identity()  # BatchNorm makes a row's loss depend on the other rows
    rows = [
        {"pixel_values": torch.randn(3, 8, 8), "labels": torch.randint(max(class_count, 2), (8, 8))}
        for _ in range(ROW_COUNT)
    ]
    for index, row in enumerate(rows):
        row["labels"][: index % 4] = 255
    return model, rows, (lambda row: int(row["labels"].ne(255).sum())) if class_count > 1 else None


def build_audio_case():
    convolution_settings = {
        "conv_dim": [8],
        "conv_stride": [10],
        "conv_kernel": [10],
        "num_conv_pos_embedding_groups": 2,
    }
    zero_probabilities = dict.fromkeys(
        ["hidden_dropout", "activation_dropout", "attention_dropout", "layerdrop", "mask_time_prob"], 0.0
    )
    config = hf.Wav2Vec2Config(
        num_labels=3,
        num_conv_pos_embeddings=4,
        initializer_range=0.3,
        **SMALL_SIZES,
        **convolution_settings,
        **zero_probabilities,
    )
    rows = [{"input_values": torch.randn(120), "labels": row % 3} for row in range(ROW_COUNT)]
    return hf.Wav2Vec2ForSequenceClassification(config), rows, None


def ignore_some_labels(labels):
    return [-100 if index % 3 == 1 else label for index, label in enumerate(labels)]


MODELS = {
    "single label": lambda: build_sequence_case(lambda ids: ids[0] % 3, num_labels=3),
    "multi-label": lambda: build_sequence_case(lambda ids: [float(token % 2) for token in ids[:3]], num_labels=3),
    "regression": lambda: build_sequence_case(lambda ids: ids[0] / 7, num_labels=1),
    "several regressions": lambda: build_sequence_case(
        lambda ids: [ids[0] / 7, -1.5], num_labels=2, problem_type="regression"
    ),
    "multiple choice": build_multiple_choice_case,
    "image classification": build_image_case,
    "token classification": lambda: (
        build_bert(hf.BertForTokenClassification, num_labels=3),
        build_text_rows(lambda ids: ignore_some_labels([token % 3 for token in ids])),
        count_labels,
    ),
    "masked language model": lambda: (
        build_bert(hf.BertForMaskedLM),
        build_text_rows(ignore_some_labels),
        count_labels,
    ),
    "causal language model": lambda: (
        build_gpt2(),
        build_text_rows(lambda ids: [-100, *ignore_some_labels(ids[1:])]),
        count_shifted_labels,
    ),
    "encoder-decoder": lambda: (build_t5(), build_text_rows(lambda ids: ids[:0:-1]), count_labels),
    "question answering": build_answer_span_case,
    "semantic segmentation": lambda: build_segmentation_case(3),
    "binary segmentation": lambda: build_segmentation_case(1),
    "audio classification": build_audio_case,
}
