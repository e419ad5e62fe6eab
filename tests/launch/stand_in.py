"""Stands in for gcloud, gcsfuse, kubectl and srun: `stand_in.py FOLDER TOOL ARGUMENT...`.

Calls are logged to FOLDER/calls.jsonl. Two workers run as local processes, in FOLDER/worker0 and worker1.
FOLDER/states holds the states that the queued resource will be seen in, a line each; the last one stays.
"""

import json
import os
import shutil
import subprocess
import sys

folder, tool, *words = sys.argv[1:]
workers = [f"{folder}/worker{index}" for index in range(2)]


def option(name):
    return next((word.split("=", 1)[1] for word in words if word.startswith(f"{name}=")), None)


def run_everywhere(command, homes):
    processes = [
        subprocess.Popen(command, cwd=home, env={**os.environ, "HOME": home}, start_new_session=True) for home in homes
    ]
    return max(abs(process.wait()) for process in processes)


def list_queue():
    with open(f"{folder}/states") as file:
        state, *later = file.read().split()
    with open(f"{folder}/states", "w") as file:
        file.write("\n".join(later or [state]))
    if state == "error":
        sys.exit("The service is unavailable.")
    states = {"other-pod": "ACTIVE"} | ({} if state == "missing" else {"pod": state})
    path = "projects/p/locations/z/queuedResources"
    print(json.dumps([{"name": f"{path}/{name}", "state": {"state": states[name]}} for name in states]))


def gcloud():
    homes = workers if option("--worker") == "all" else workers[:1]
    if words[2:4] == ["queued-resources", "list"]:
        list_queue()
    elif words[2:4] == ["tpu-vm", "ssh"]:
        sys.exit(run_everywhere(["/bin/sh", "-c", option("--command")], homes))
    elif words[2:4] == ["tpu-vm", "scp"]:
        for home in homes:
            for path in words[4 : words.index("pod:")]:
                shutil.copy(path, home)


def srun():
    if ":" in words:
        sys.exit("srun: error: a lone colon starts a heterogeneous job")
    first = next(index for index, word in enumerate(words) if not word.startswith("-"))
    sys.exit(run_everywhere(words[first:], workers[: int(option("--ntasks"))]))


call = {"tool": tool, "words": words, "input": sys.stdin.read() if tool == "kubectl" else None}
with open(f"{folder}/calls.jsonl", "a") as log:
    log.write(json.dumps(call) + "\n")
if tool == "gcloud":
    gcloud()
elif tool == "srun":
    srun()
