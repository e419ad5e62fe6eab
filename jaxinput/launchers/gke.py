"""Runs one program on a TPU slice in GKE, as a JobSet with one pod per host.

    jaxinput launch gke --name detector --image IMAGE --accelerator tpu-v5-lite-podslice --topology 4x4 \\
        -- python train.py

The JobSet goes to kubectl's current context. With --dry-run its manifest is printed instead.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from .arguments import (
    add_cloud_options,
    add_passed,
    make_parser,
    non_negative_int,
    parse_cloud_arguments,
    positive_int,
    resource_name,
)

Manifest = dict[str, Any]

MOUNT_OPTIONS = (
    "implicit-dirs",
    "metadata-cache:ttl-secs:-1",
    "metadata-cache:stat-cache-max-size-mb:-1",
    "file-system:kernel-list-cache-ttl-secs:-1",
)


def job_set(args: argparse.Namespace) -> Manifest:
    hosts = math.prod(args.topology) // args.chips_per_host
    job = {
        "completionMode": "Indexed",
        "completions": hosts,
        "parallelism": hosts,
        "backoffLimit": 0,  # JAX cannot take one host back: fail the job, and the JobSet restarts them all.
        "template": _patched(pod(args), args.patch_pod),
    }
    manifest = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": args.name,
            "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
            **({"namespace": args.namespace} if args.namespace else {}),
        },
        "spec": {
            "failurePolicy": {"maxRestarts": args.restarts},
            "replicatedJobs": [{"name": "slice", "replicas": 1, "template": {"spec": job}}],
        },
    }
    return _patched(manifest, args.patch_jobset)


def pod(args: argparse.Namespace) -> Manifest:
    container: Manifest = {
        "name": "main",
        "image": args.image,
        "command": [_literal(word) for word in args.program],
        "env": [{"name": name, "value": _literal(value)} for name, value in dict(args.env).items()],
        "resources": {"limits": {"google.com/tpu": str(args.chips_per_host)}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    spec: Manifest = {
        "restartPolicy": "Never",
        "nodeSelector": {
            "cloud.google.com/gke-tpu-accelerator": args.accelerator,
            "cloud.google.com/gke-tpu-topology": "x".join(map(str, args.topology)),
            **dict(args.node_selector),
        },
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    if args.service_account:
        spec["serviceAccountName"] = args.service_account
    if args.grace_seconds is not None:
        spec["terminationGracePeriodSeconds"] = args.grace_seconds
    if args.spot:
        spec["nodeSelector"]["cloud.google.com/gke-spot"] = "true"
        spec["tolerations"] = [{"key": "cloud.google.com/gke-spot", "operator": "Exists", "effect": "NoSchedule"}]
    if args.mount:
        container["volumeMounts"].append({"name": "data", "mountPath": args.mount.folder, "readOnly": True})
    spec["containers"] = [_patched(container, args.patch_container)]
    if not args.mount:
        return {"spec": spec}

    spec["volumes"] += _bucket_volumes(args.mount.bucket, args.file_cache_mb, args.gcsfuse)
    # A limit of 0 is none: the sidecar that runs gcsfuse must keep up with the host.
    sidecar = {"gke-gcsfuse/volumes": "true", "gke-gcsfuse/cpu-limit": "0", "gke-gcsfuse/memory-limit": "0"}
    return {"metadata": {"annotations": sidecar}, "spec": spec}


def _bucket_volumes(bucket: str, file_cache_mb: int | None, further: list[str]) -> list[Manifest]:
    options, cache = list(MOUNT_OPTIONS), []
    if file_cache_mb:
        options += [f"file-cache:max-size-mb:{file_cache_mb}", "file-cache:cache-file-for-range-read:true"]
        cache = [{"name": "gke-gcsfuse-cache", "emptyDir": {"medium": "Memory"}}]
    driver = {
        "driver": "gcsfuse.csi.storage.gke.io",
        "readOnly": True,
        "volumeAttributes": {"bucketName": bucket, "mountOptions": ",".join(options + further)},
    }
    return [{"name": "data", "csi": driver}, *cache]


def _patched(value: Any, patches: Sequence[Any]) -> Any:
    """Objects are merged, lists are extended, null removes a key, and anything else replaces."""
    for patch in patches:
        if isinstance(value, dict) and isinstance(patch, dict):
            merged = value | {key: _patched(value.get(key), [item]) for key, item in patch.items()}
            value = {key: item for key, item in merged.items() if item is not None}
        else:
            value = value + patch if isinstance(value, list) and isinstance(patch, list) else patch
    return value


def _patch(text: str) -> Manifest:
    try:
        patch = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text[:200]!r}: {error}") from None
    if not isinstance(patch, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text[:200]!r}")
    return patch


def _label(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([-\w./]+)=([-\w.]*)", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"expected a node's label as KEY=VALUE, got {text!r}")
    return match[1], match[2]


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _topology(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){1,2}", text):
        raise argparse.ArgumentTypeError(f"expected chips per axis, as in 4x4 or 2x2x4, got {text!r}")
    return [int(side) for side in text.split("x")]


def parse_arguments(words: Sequence[str], prog: str) -> argparse.Namespace:
    parser = make_parser(prog, __doc__)
    parser.add_argument("--name", type=resource_name, required=True, help="of the JobSet")
    parser.add_argument("--image", required=True, help="a container image that holds the program")
    parser.add_argument("--accelerator", required=True, help="as in tpu-v5-lite-podslice or tpu-v6e-slice")
    parser.add_argument("--topology", type=_topology, required=True, help="as in 4x4")
    parser.add_argument("--chips-per-host", type=positive_int, default=4, metavar="N", help="default: 4")
    parser.add_argument("--namespace")
    parser.add_argument("--service-account", help="the Kubernetes account that may use the buckets")
    parser.add_argument(
        "--node-selector", type=_label, action="append", default=[], metavar="KEY=VALUE", help="may be repeated"
    )
    parser.add_argument(
        "--grace-seconds", type=non_negative_int, metavar="S", help="from SIGTERM to SIGKILL; default: Kubernetes' 30"
    )
    for part, name in (("jobset", "JobSet"), ("pod", "pod template"), ("container", "container")):
        text = f"merged into the {name}; may be repeated"
        parser.add_argument(f"--patch-{part}", type=_patch, action="append", default=[], metavar="JSON", help=text)
    add_passed(parser, "--kubectl", "`kubectl create`", "--context=NAME")
    add_passed(parser, "--gcsfuse", "the mount", "only-dir=coco")
    add_cloud_options(parser)
    args = parse_cloud_arguments(parser, words)
    if (chips := math.prod(args.topology)) % args.chips_per_host:
        parser.error(f"the topology's {chips} chips do not fill hosts of {args.chips_per_host}; set --chips-per-host")
    return args


def main(words: Sequence[str], prog: str) -> int:
    args = parse_arguments(words, prog)
    manifest = json.dumps(job_set(args), indent=2)
    if args.dry_run:
        print(manifest)
        return 0
    try:
        command = ["kubectl", "create", "--filename=-", *args.kubectl]
        return subprocess.run(command, input=manifest, text=True).returncode
    except FileNotFoundError:
        sys.exit(f"{args.prog}: kubectl is not on the PATH. Install it, or add --dry-run to get the manifest.")
