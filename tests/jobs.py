"""Real training processes for the fault tests. A fork server has the libraries loaded, so each starts at once."""

import gc
import io
import json
import multiprocessing
import os
import resource
import signal
import socket
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from transformers import BertConfig, BertModel, PrinterCallback, TrainerCallback, default_data_collator

from hf_dihcl import DIHCLTrainer
from hf_dihcl.cli.main import run_subcommand
from hf_dihcl.trainers.interruption import SavePointCallback
from toys import Net, build_dataset, build_syllabus_trainer, build_tasks, build_trainer, flatten_weights
from zoo import SMALL_SIZES, build_tokenizer

CONTEXT = multiprocessing.get_context("forkserver")


def preload_fork_server():
    """Import the libraries once in the fork server, and not in each training process or loader worker."""
    CONTEXT.set_forkserver_preload(
        [
            "jobs",
            "hf_dihcl.pipelines.text",
            "hf_dihcl.report",
            "transformers.models.bert.modeling_bert",
            "torch._dynamo",
            "peft",
            "deepspeed",
            "duckdb",
        ]
    )


def collate_with_noise(rows):
    batch = default_data_collator([{name: row[name] for name in ("x", "labels")} for row in rows])
    batch["x"][:, 1:] += torch.rand(len(rows), 4) / 10
    return batch


def save_command_inputs(directory):
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=20, max_position_embeddings=8, **SMALL_SIZES)).save_pretrained(directory / "model")
    build_tokenizer().save_pretrained(directory / "model")
    lines = [f"{3 + row % 7} {3 + row % 11} {3 + row % 2},{'ab'[row % 2]}" for row in range(40)]
    (directory / "rows.csv").write_text("\n".join(["text,label", *lines]))


@dataclass
class Job(TrainerCallback):
    directory: Path
    trainer_type: str = "rows"  # or "stream", "tasks", "bandit" or "command"
    layout: str = "one process"  # or "two processes", or "two nodes", each with a directory of its own
    resume: bool | str = False  # or a checkpoint's name
    row_count: int = 41
    batchnorm: bool = False
    disk_full: tuple[int, int] | None = None  # from this step on, no file grows past this many bytes
    sigterm_at: int | None = None  # in this step, to the last process only

    def start(self):
        """Return once training has begun, or been refused."""
        preload_fork_server()
        self.process_count = 1 if self.layout == "one process" else 2
        self.directory.mkdir(exist_ok=True)
        if self.trainer_type == "command" and not (self.directory.parent / "rows.csv").exists():
            save_command_inputs(self.directory.parent)
        for file in [*self.directory.glob("*.json"), *self.directory.glob("started")]:
            file.unlink()
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.port = server.getsockname()[1]
        processes = [
            CONTEXT.Process(target=self.run_process, args=(rank,), daemon=True) for rank in range(self.process_count)
        ]
        for process in processes:
            process.start()
        while not (self.directory / "started").exists() and all(process.is_alive() for process in processes):
            time.sleep(0.002)
        return processes

    def run(self):
        """Return the result of each process."""
        for process in self.start():
            process.join(120)
            assert process.exitcode == 0, "a process crashed or hung"
        return [json.loads((self.directory / f"{rank}.json").read_text()) for rank in range(self.process_count)]

    def run_process(self, rank):
        gc.freeze()
        torch.set_num_threads(1)
        has_two_nodes = self.layout == "two nodes"
        if self.process_count > 1:
            environment = {
                "RANK": rank,
                "WORLD_SIZE": 2,
                "LOCAL_RANK": 0 if has_two_nodes else rank,
                "LOCAL_WORLD_SIZE": 2 - has_two_nodes,
            }
            environment |= {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": self.port,
                "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
            }
            os.environ.update({name: str(value) for name, value in environment.items()})
        output = self.directory / f"node-{rank * has_two_nodes}"
        try:
            run_trainer = self.run_command if self.trainer_type == "command" else self.run_trainer
            trainer = run_trainer(output, has_two_nodes)
            state = trainer.hardness_table().to_dict() if isinstance(trainer, DIHCLTrainer) else trainer.syllabus()
            result = {
                "weights": flatten_weights(trainer.model).tolist(),
                "state": json.dumps(state),
                "step": trainer.state.global_step,
            }
            assert trainer.args.world_size == self.process_count
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        resource.setrlimit(resource.RLIMIT_FSIZE, [resource.getrlimit(resource.RLIMIT_FSIZE)[1]] * 2)
        (self.directory / f"{rank}.json").write_text(json.dumps(result))

    def run_trainer(self, output, has_two_nodes):
        model, rows = Net(dropout=0.3), build_dataset(self.row_count)
        if self.batchnorm:
            model.body.insert(1, nn.BatchNorm1d(8))
        settings = {
            "save_strategy": "steps",
            "save_steps": 3,
            "save_total_limit": 2,
            "save_on_each_node": has_two_nodes,
            "per_device_train_batch_size": 4 // self.process_count,
            "enable_jit_checkpoint": bool(self.sigterm_at),
            "eval_strategy": "epoch",
            "trainer_kwargs": {
                "eval_dataset": build_dataset(4),
                "callbacks": [self],
                "data_collator": collate_with_noise,
            },
        }
        stream = rows.to_iterable_dataset(num_shards=min(2, len(rows))).shuffle(seed=0, buffer_size=8)
        match self.trainer_type:
            case "rows":
                trainer = build_trainer(output, {"budget": 0.7}, model, rows, **settings)
            case "stream":
                trainer = build_trainer(
                    output, {"budget": 0.7, "id_column": "note"}, model, stream, max_steps=30, **settings
                )
            case "tasks":
                config, tasks = {"target_task": "a", "mix_tasks": True}, build_tasks() | {"b": stream}
                trainer = build_syllabus_trainer(output, config, model, tasks, max_steps=30, **settings)
            case "bandit":
                trainer = build_syllabus_trainer(
                    output, {"signal": "vcg", "score_every": 2}, model, max_steps=30, **settings
                )
        trainer.remove_callback(PrinterCallback)
        for callback in trainer.callback_handler.callbacks:
            if self.sigterm_at and isinstance(callback, SavePointCallback):
                callback.termination_signal.manager.kill_wait = 0
        trainer.train(str(output / self.resume) if isinstance(self.resume, str) else self.resume)
        return trainer

    def run_command(self, output, has_two_nodes):
        """Run `hf-dihcl train`, which decides for itself whether to resume. The report is left out."""
        trainers, directory = [], self.directory.parent

        def attach_callback(trainer):
            trainers.append(trainer)
            trainer.add_callback(self)
            return trainer

        flags = "--use_cpu --bf16 false --max_steps 20 --budget 0.7 --disable_tqdm true"
        flags += f" --save_on_each_node {has_two_nodes}"
        flags += f" --per_device_train_batch_size {4 // self.process_count} --model_name_or_path"
        with (
            patch("hf_dihcl.cli.train.show_only_progress", attach_callback),
            patch("hf_dihcl.report.build_report"),
            redirect_stdout(io.StringIO()),
        ):
            data, model = str(directory / "rows.csv"), str(directory / "model")
            run_subcommand("train", [data, "--output_dir", str(output), *flags.split(), model])
        return trainers[0]

    def on_train_begin(self, args, state, control, **kwargs):
        (self.directory / "started").write_text(str(state.global_step))

    def on_step_begin(self, args, state, control, **kwargs):
        if self.disk_full and state.global_step == self.disk_full[0]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.disk_full[1], resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        if state.global_step + 1 == self.sigterm_at and args.process_index == self.process_count - 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    def on_save(self, args, state, control, **kwargs):
        if args.should_save:
            (self.directory / f"saved-{state.global_step}").touch()
