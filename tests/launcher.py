"""Start a script in this directory under torchrun."""

import socket
import subprocess
import sys
from pathlib import Path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]


def run_processes(process_count, script_name, *arguments):
    options = [f"--nproc_per_node={process_count}", "--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    script = Path(__file__).parent / script_name
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script, *arguments], check=True, timeout=900
    )
