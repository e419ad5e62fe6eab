"""Each host's rows and parts, under the real orders of devices."""

import collections

import jax
import numpy as np
import pytest

import jaxinput
from tests.tpu.compiling import FEW_HOSTS, PODS, TOPOLOGIES, devices_of, mesh_of

RECORDS = [{"x": np.int32(n)} for n in range(4096)]


@pytest.fixture
def on_host(monkeypatch):
    def make_loader(host, mesh, **options):
        monkeypatch.setattr(jax, "process_index", lambda: host)
        return jaxinput.Loader(RECORDS, [], global_batch_size=1024, sharding=mesh, **options)

    return make_loader


def hosts_of(mesh):
    return sorted({device.process_index for device in mesh.devices.flat})


@pytest.mark.parametrize("model", [None, 2])
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_a_host_builds_the_rows_of_its_devices_and_no_others(on_host, topology, model):
    mesh = mesh_of(topology, model=model)
    expected, blocks = collections.defaultdict(set), np.arange(1024).reshape(mesh.shape["data"], -1)
    for (block, *_), device in np.ndenumerate(mesh.devices):
        expected[device.process_index].update(blocks[block].tolist())
    assert {host: on_host(host, mesh).rows.tolist() for host in hosts_of(mesh)} == {
        host: sorted(rows) for host, rows in expected.items()
    }


@pytest.mark.parametrize("topology", FEW_HOSTS + PODS)
def test_with_a_part_for_each_device_the_hosts_read_equal_shares_that_never_overlap(on_host, topology, caplog):
    mesh, read = mesh_of(topology), []
    for host in hosts_of(mesh):
        loader = on_host(host, mesh, locality=mesh.size)
        read.append({*np.concatenate([loader.builder.plan.records(step, loader.rows) for step in range(12)]).tolist()})
    assert {len(records) for records in read} == {len(RECORDS) // len(read)}
    assert len(set().union(*read)) == len(RECORDS)
    assert loader.element_spec and "locality" not in caplog.text


def test_a_part_for_each_host_is_warned_of(on_host, caplog):
    assert on_host(0, mesh_of("v5p:2x2x4"), locality=4).element_spec
    assert "reads 4 of the parts, 100% of the data, to build 25% of the rows. locality=16" in caplog.text


@pytest.mark.parametrize("topology", FEW_HOSTS[:2])
def test_a_loader_without_a_mesh_says_why_it_will_not_mix_with_make_mesh(on_host, topology, monkeypatch, caplog):
    monkeypatch.setattr(jax, "devices", lambda: devices_of(topology))
    assert on_host(0, None).element_spec
    assert "jax.make_mesh would order them otherwise" in caplog.text and "Pass sharding=mesh" in caplog.text
