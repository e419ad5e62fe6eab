import copy
import json
import re

import kubernetes_validate
import pytest
from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec

from tests.launch.harness import AWKWARD, assert_refused

JOB = "gke.py", "--name", "detector", "--image", "example.test/train:1", "--accelerator", "tpu-v6e-slice"
EVERYTHING = (
    *("--spot", "--restarts", 5, "--mount", "gs://my-data:/my data", "--file-cache-mb", 9000),
    *("--namespace", "vision", "--service-account", "trainer"),
)


def manifest(cluster, *options, topology="4x4", program=("python", "train.py")):
    result = cluster.run(*JOB, "--topology", topology, *options, "--dry-run", "--", *program)
    assert result.returncode == 0, result.stderr
    assert cluster.calls("kubectl") == []
    return json.loads(result.stdout)


def job_of(job_set):
    return job_set["spec"]["replicatedJobs"][0]["template"]["spec"]


def validate(job_set):
    # These models come from JobSet's OpenAPI schema. They drop unknown fields, hence the round trip.
    assert JobsetV1alpha2JobSetSpec.from_dict(job_set["spec"]).to_dict() == job_set["spec"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": job_set["metadata"], "spec": job_of(job_set)}
    kubernetes_validate.validate(job, "1.33", strict=True)


@pytest.mark.parametrize("options", [(), EVERYTHING])
def test_the_manifest_fits_the_schemas(cluster, options):
    job_set = manifest(cluster, *options)
    assert (job_set["apiVersion"], job_set["kind"]) == ("jobset.x-k8s.io/v1alpha2", "JobSet")
    validate(job_set)

    misspelt = copy.deepcopy(job_set)
    misspelt["spec"]["failurePolicy"]["maxRestart"] = 1
    with pytest.raises(AssertionError):
        validate(misspelt)
    job_set["metadata"]["annotation"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(job_set)


@pytest.mark.parametrize(("topology", "chips", "hosts"), [("4x4", 4, 4), ("2x4x4", 4, 8), ("2x4", 8, 1)])
def test_there_is_one_pod_per_host_with_shared_memory(cluster, topology, chips, hosts):
    job = job_of(manifest(cluster, "--chips-per-host", chips, topology=topology))
    assert (job["parallelism"], job["completions"], job["backoffLimit"]) == (hosts, hosts, 0)
    pod = job["template"]["spec"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": topology,
    }
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": str(chips)}
    assert pod["containers"][0]["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]
    assert pod["volumes"] == [{"name": "shm", "emptyDir": {"medium": "Memory"}}]


def test_spot_restarts_and_the_mount(cluster):
    job_set = manifest(cluster, *EVERYTHING)
    assert job_set["metadata"]["namespace"] == "vision"
    assert job_set["spec"]["failurePolicy"] == {"maxRestarts": 5}
    pod = job_of(job_set)["template"]
    assert pod["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    assert pod["spec"]["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert pod["spec"]["serviceAccountName"] == "trainer"
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {each["mountPath"]: volumes[each["name"]] for each in pod["spec"]["containers"][0]["volumeMounts"]}
    assert mounts["/my data"]["csi"]["volumeAttributes"]["bucketName"] == "my-data"
    assert "file-cache:max-size-mb:9000" in mounts["/my data"]["csi"]["volumeAttributes"]["mountOptions"]


def test_arguments_and_variables_survive_the_kubelets_expansion(cluster):
    def expand(text):
        return re.sub(r"\$\$|\$\(HOME\)", lambda match: "$" if match[0] == "$$" else "/root", text)

    job_set = manifest(cluster, "--env", "NOTE=$(HOME) $$5", program=["python", *AWKWARD])
    (container,) = job_of(job_set)["template"]["spec"]["containers"]
    assert [expand(word) for word in container["command"]] == ["python", *AWKWARD]
    variables = {each["name"]: expand(each["value"]) for each in container["env"]}
    assert (variables["NOTE"], variables["JAXINPUT_DISTRIBUTED"]) == ("$(HOME) $$5", "1")


def test_kubectl_gets_what_the_dry_run_prints(cluster):
    printed = manifest(cluster)
    assert cluster.run(*JOB, "--topology", "4x4", "--", "python", "train.py").returncode == 0
    (call,) = cluster.calls("kubectl")
    assert (call["words"], json.loads(call["input"])) == (["create", "--filename=-"], printed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--topology", "16"], "as in 4x4"),
        (["--topology", "1x1"], "set --chips-per-host"),
        (["--name", "My_Job"], "lower-case letters"),
        (["--mount", "gs://bucket/coco:/data"], "a whole bucket and an absolute folder"),
        (["--file-cache-mb", "100"], "add --mount"),
        ([], "kubectl is not on the PATH"),
    ],
)
def test_bad_input_is_refused(cluster, options, message):
    (cluster.bin / "kubectl").unlink()
    assert_refused(cluster.run(*JOB, "--topology", "4x4", *options, "--", "python"), message)


def test_anything_can_be_added_to_the_manifest(cluster):
    options = [
        *("--node-selector", "cloud.google.com/reservation-name=ours", "--grace-seconds", 120, "--spot"),
        *("--mount", "my-data:/data", "--gcsfuse=only-dir=coco"),
        *("--patch-jobset", '{"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}, "annotations": null}}'),
        *("--patch-pod", '{"spec": {"hostNetwork": true, "tolerations": [{"operator": "Exists"}]}}'),
        *("--patch-container", '{"resources": {"limits": {"memory": "9Gi"}}}'),
    ]
    validate(job_set := manifest(cluster, *options))
    assert job_set["metadata"] == {"name": "detector", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    pod = job_of(job_set)["template"]["spec"]
    assert (pod["terminationGracePeriodSeconds"], pod["hostNetwork"], len(pod["tolerations"])) == (120, True, 2)
    assert pod["nodeSelector"]["cloud.google.com/reservation-name"] == "ours"
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4", "memory": "9Gi"}
    assert pod["volumes"][1]["csi"]["volumeAttributes"]["mountOptions"].endswith(",only-dir=coco")
    cluster.run(*JOB, "--topology", "4x4", "--kubectl=--context=lab", "--", "true")
    assert cluster.calls("kubectl")[0]["words"][-1] == "--context=lab"
    for bad in ("[1]", "{"):
        assert_refused(cluster.run(*JOB, "--topology", "4x4", "--patch-pod", bad, "--", "true"), "a JSON object")
