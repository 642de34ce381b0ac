"""Flags and `jax.distributed` initialization for multi-host runs."""

import ipaddress
import os
import socket

from absl import flags

from captioner.errors import InputError


def define_host_flags(values: flags.FlagValues) -> None:
    help_text = "For a multi-host run: auto on a TPU pod or under Slurm, or host 0's ADDRESS:PORT."
    flags.DEFINE_string("coordinator", None, help_text, values)
    help_text = "Number of hosts. Requires --coordinator=ADDRESS:PORT."
    flags.DEFINE_integer("hosts", None, help_text, lower_bound=1, flag_values=values)
    help_text = "Index of this host, from 0. Requires --coordinator=ADDRESS:PORT."
    flags.DEFINE_integer("host", None, help_text, lower_bound=0, flag_values=values)


def initialize_distributed(values: flags.FlagValues) -> bool:
    """Initializes `jax.distributed` if `--coordinator` is set. Returns whether this is host 0."""
    has_address = values.coordinator not in (None, "auto")
    if has_address:
        is_valid = None not in (values.host, values.hosts) and values.host < values.hosts
    else:
        is_valid = values.host is None and values.hosts is None
    if not is_valid:
        raise InputError(
            "Pass --coordinator=ADDRESS:PORT, --hosts=N and --host=0 to N-1 together. Got "
            f"coordinator={values.coordinator}, hosts={values.hosts} and host={values.host}."
        )
    if values.coordinator is None:
        return True

    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    # Hosts can deadlock when they load a cached program that contains a collective.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(
            values.coordinator if has_address else None,
            values.hosts,
            values.host,
            local_device_ids=_get_slurm_device_ids(),
            cluster_detection_method="deactivate" if has_address else None,
            coordinator_bind_address=_get_bind_address(values) if has_address else None,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"jax.distributed.initialize failed for --coordinator={values.coordinator}: {error}"
        ) from error
    return jax.process_index() == 0


def _get_bind_address(values: flags.FlagValues) -> str:
    """Returns the address for host 0 to listen on.

    JAX's default is every interface, but the service has no authentication, so this binds only
    the address in `--coordinator`. Debian and Ubuntu map the local hostname to 127.0.1.1, which
    other hosts could never reach, so that case is refused.
    """
    if address := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return address
    hostname, _, port = values.coordinator.rpartition(":")
    if values.host == 0 and values.hosts > 1 and (loopback := _resolve_loopback_alias(hostname)):
        raise InputError(
            f"--coordinator={values.coordinator} resolves to {loopback} on this host, which other "
            f"hosts cannot reach. Pass this host's network address instead of {hostname}, or set "
            f"JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:{port}. On a single machine, use localhost."
        )
    return values.coordinator


def _resolve_loopback_alias(hostname: str) -> str | None:
    """Returns the loopback address of a `hostname` that does not itself name loopback."""
    try:
        address = socket.gethostbyname(hostname)
    except OSError:  # JAX reports a name that it cannot resolve either
        return None
    is_explicit = hostname in (address, "localhost")
    return address if ipaddress.ip_address(address).is_loopback and not is_explicit else None


def _get_slurm_device_ids() -> list[int] | None:
    """Returns all of the node's GPU ids if Slurm runs one task per node.

    JAX's default under Slurm is one GPU per task, which would leave the others idle.
    """
    task_count = os.environ.get("SLURM_NTASKS")
    node_count = os.environ.get("SLURM_JOB_NUM_NODES")
    gpu_count = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    return list(range(gpu_count)) if gpu_count and task_count == node_count else None
