"""Runs one program on a TPU slice in GKE, as a JobSet with one pod per host.

    python launch/gke.py --name detector --image IMAGE --accelerator tpu-v5-lite-podslice --topology 4x4 \\
        -- python train.py

The JobSet goes to kubectl's current context. With --dry-run its manifest is printed instead.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from typing import Any

from arguments import add_cloud_options, make_parser, parse_cloud_arguments, positive_int, resource_name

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
        "template": pod(args),
    }
    return {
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
        },
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    if args.service_account:
        spec["serviceAccountName"] = args.service_account
    if args.spot:
        spec["nodeSelector"]["cloud.google.com/gke-spot"] = "true"
        spec["tolerations"] = [{"key": "cloud.google.com/gke-spot", "operator": "Exists", "effect": "NoSchedule"}]
    if not args.mount:
        return {"spec": spec}

    container["volumeMounts"].append({"name": "data", "mountPath": args.mount.folder, "readOnly": True})
    spec["volumes"] += _bucket_volumes(args.mount.bucket, args.file_cache_mb)
    # A limit of 0 is none: the sidecar that runs gcsfuse must keep up with the host.
    sidecar = {"gke-gcsfuse/volumes": "true", "gke-gcsfuse/cpu-limit": "0", "gke-gcsfuse/memory-limit": "0"}
    return {"metadata": {"annotations": sidecar}, "spec": spec}


def _bucket_volumes(bucket: str, file_cache_mb: int | None) -> list[Manifest]:
    options, cache = list(MOUNT_OPTIONS), []
    if file_cache_mb:
        options += [f"file-cache:max-size-mb:{file_cache_mb}", "file-cache:cache-file-for-range-read:true"]
        cache = [{"name": "gke-gcsfuse-cache", "emptyDir": {"medium": "Memory"}}]
    driver = {
        "driver": "gcsfuse.csi.storage.gke.io",
        "readOnly": True,
        "volumeAttributes": {"bucketName": bucket, "mountOptions": ",".join(options)},
    }
    return [{"name": "data", "csi": driver}, *cache]


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _topology(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){1,2}", text):
        raise argparse.ArgumentTypeError(f"expected chips per axis, as in 4x4 or 2x2x4, got {text!r}")
    return [int(side) for side in text.split("x")]


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--name", type=resource_name, required=True, help="of the JobSet")
    parser.add_argument("--image", required=True, help="a container image that holds the program")
    parser.add_argument("--accelerator", required=True, help="as in tpu-v5-lite-podslice or tpu-v6e-slice")
    parser.add_argument("--topology", type=_topology, required=True, help="as in 4x4")
    parser.add_argument("--chips-per-host", type=positive_int, default=4, metavar="N", help="default: 4")
    parser.add_argument("--namespace")
    parser.add_argument("--service-account", help="the Kubernetes account that may use the buckets")
    add_cloud_options(parser)
    args = parse_cloud_arguments(parser)
    if (chips := math.prod(args.topology)) % args.chips_per_host:
        parser.error(f"the topology's {chips} chips do not fill hosts of {args.chips_per_host}; set --chips-per-host")
    return args


def main() -> int:
    args = parse_arguments()
    manifest = json.dumps(job_set(args), indent=2)
    if args.dry_run:
        print(manifest)
        return 0
    try:
        return subprocess.run(["kubectl", "create", "--filename=-"], input=manifest, text=True).returncode
    except FileNotFoundError:
        sys.exit("gke.py: kubectl is not on the PATH. Install it, or add --dry-run to get the manifest.")


if __name__ == "__main__":
    sys.exit(main())
