"""What a user can ask of the launcher, on the command line or from Python."""

import dataclasses
from pathlib import Path
from typing import Literal

from treadle_common.errors import UserError
from treadle_common.flags import flag

Accelerator = Literal["cpu", "gpu", "cuda", "mps", "npu", "tpu", "auto"]
Strategy = Literal[
    "ddp",
    "ddp_find_unused_parameters_true",
    "dp",
    "deepspeed",
    "deepspeed_stage_1",
    "deepspeed_stage_2",
    "deepspeed_stage_3",
    "fsdp",
]
Precision = Literal[
    "64-true",
    "32-true",
    "16-true",
    "16-mixed",
    "bf16-true",
    "bf16-mixed",
    "transformer-engine",
    "transformer-engine-float16",
    "64",
    "32",
    "16",
    "bf16",
]
Prefix = Literal["all", "others", "none"]

MAX_NODES = 4096

FABRIC_FLAGS = (
    "accelerator",
    "strategy",
    "devices",
    "num_nodes",
    "node_rank",
    "main_address",
    "main_port",
    "precision",
)
# torchrun has these too, but they do not choose its conventions.
SHARED_FLAGS = ("node_rank", "module", "no_python", "log_dir", "max_restarts", "shutdown_timeout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Starts SCRIPT once for each device, and supervises the ranks until all have ended.

    The first eight flags are `fabric run`'s, and also count after SCRIPT, up to a `--`.
    Everything else after SCRIPT is the script's.

    The flags from --nproc-per-node to --logs-specs are torchrun's. With any of them its conventions hold:
    all that follows SCRIPT is the script's, it may call fabric.launch(), and its lines have no prefix.
    """

    accelerator: Accelerator | None = flag(
        "The kind of device. Detected if left out: CUDA, then Ascend, then the CPU.", default=None
    )
    strategy: Strategy | None = flag("Fabric's strategy. dp runs one process.", default=None, metavar="NAME")
    devices: str = flag(
        "The devices of each node: a count (2), a list (1,3 or 3,), or -1 or auto for all.", default="1", metavar="SPEC"
    )
    num_nodes: int | None = flag(
        "How many machines. Default: from SLURM or Open MPI, else 1.", default=None, minimum=1, maximum=MAX_NODES
    )
    node_rank: int | None = flag("This machine's index. Default: from the scheduler, else 0.", default=None, minimum=0)
    main_address: str | None = flag(
        "Where node 0 is. Default: from the scheduler, else 127.0.0.1.", default=None, metavar="HOST"
    )
    main_port: int | None = flag(
        "The port on node 0. Default: a free one for one node; for several, one for each scheduler job, else 29400.",
        default=None,
        minimum=0,
        maximum=65535,
    )
    precision: Precision | None = flag("Fabric's precision, such as bf16-mixed.", default=None, metavar="NAME")

    fabric_launch: bool = flag("The script calls fabric.launch() itself.", default=False)
    module: bool = flag("SCRIPT is a module, as in python -m.", default=False, short="m")
    no_python: bool = flag("SCRIPT is a program, to be run as it is.", default=False)
    python: str | None = flag(
        "The ranks' interpreter. Default: the active virtual environment's, else the launcher's.",
        default=None,
        metavar="PATH",
    )
    bind_cores: bool = flag("Pin each rank to cores of its own.", default=False)

    prefix: Prefix | None = flag(
        "Whose lines start with their rank; others means all but rank 0. Default: all, or none for one process.",
        default=None,
    )
    rank_filter: str | None = flag("Show only these ranks' output, as in 0,3.", default=None, metavar="RANKS")
    log_dir: Path | None = flag("Also append each rank's stdout and stderr to files in this folder.", default=None)

    max_restarts: int = flag("How often to start all ranks again after a failure or a stall.", default=0, minimum=0)
    stall_timeout: float | None = flag(
        "Dump every rank's stack and fail when no rank has printed for this long.",
        default=None,
        minimum=0.1,
        metavar="SECONDS",
    )
    shutdown_timeout: float | None = flag(
        "How long ranks get between the request to stop and SIGKILL. Default: 10, or 30 with torchrun's flags.",
        default=None,
        minimum=0,
        metavar="SECONDS",
    )
    join_timeout: float = flag("How long to wait for the other nodes.", default=900.0, minimum=1, metavar="SECONDS")
    heartbeat_timeout: float = flag(
        "How long a node may be silent before it counts as lost.", default=30.0, minimum=2, metavar="SECONDS"
    )

    nproc_per_node: str | None = flag(
        "The ranks of this node: a count, or one for each gpu, npu or cpu; auto takes the first kind that there is.",
        default=None,
        metavar="N",
    )
    nnodes: str | None = flag("How many machines, or MIN:MAX for an elastic job.", default=None, metavar="N")
    standalone: bool = flag("One node, on a free port.", default=False)
    master_addr: str | None = flag("Where node 0 is, in a static rendezvous.", default=None, metavar="HOST")
    master_port: int | None = flag(
        "The port on node 0. Default: a free one for one node, else 29500.", default=None, minimum=0, maximum=65535
    )
    rdzv_backend: str | None = flag(
        "static (the default), or one of torch's rendezvous backends, such as c10d.", default=None, metavar="NAME"
    )
    rdzv_endpoint: str | None = flag("Where the nodes meet.", default=None, metavar="HOST:PORT")
    rdzv_id: str | None = flag("The job's name, the same on all nodes.", default=None, metavar="ID")
    rdzv_conf: str | None = flag(
        "The backend's settings, such as last_call_timeout=5.", default=None, metavar="KEY=VALUE,..."
    )
    local_addr: str | None = flag("Where the others reach this node.", default=None, metavar="HOST")
    role: str | None = flag("The ROLE_NAME of this node's ranks.", default=None, metavar="NAME")
    redirects: str | None = flag(
        "The streams that go to log files: 1 stdout, 2 stderr, 3 both, or by local rank, as in 0:1,1:3.",
        default=None,
        short="r",
        metavar="STREAMS",
    )
    tee: str | None = flag(
        "The streams that go to log files and to the console.", default=None, short="t", metavar="STREAMS"
    )
    local_ranks_filter: str | None = flag("Show only these local ranks' output.", default=None, metavar="RANKS")
    duplicate_stdout_filters: str | None = flag(
        "Copy the teed lines that hold one of these to filtered_stdout.log.", default=None, metavar="TEXT,..."
    )
    duplicate_stderr_filters: str | None = flag("The same for stderr.", default=None, metavar="TEXT,...")
    signals_to_handle: str | None = flag(
        "More signals that end the job as SIGTERM does, such as SIGUSR1.", default=None, metavar="NAME,..."
    )
    virtual_local_rank: bool = flag("Show each rank only its own GPU, with LOCAL_RANK 0.", default=False)
    run_path: bool = flag("SCRIPT is a Python file, whatever -m and --no-python say.", default=False)
    start_method: Literal["spawn", "fork", "forkserver"] | None = flag(
        "With any of these, each rank is a new interpreter.", default=None
    )
    monitor_interval: float | None = flag(
        "Any interval is met, as a rank's end is noticed at once.", default=None, minimum=0, metavar="SECONDS"
    )
    numa_binding: str | None = flag("Not supported; see --bind-cores.", default=None, metavar="MODE")
    event_log_handler: str | None = flag("Only null is supported.", default=None, metavar="NAME")
    logs_specs: str | None = flag("Only default is supported.", default=None, metavar="NAME")

    @property
    def is_torchrun(self) -> bool:
        """Whether torchrun's conventions hold."""
        return any(getattr(self, name) is not None and getattr(self, name) is not False for name in TORCHRUN_FLAGS)

    def __post_init__(self) -> None:
        # The flag parser has checked the bounds for the command line, but not for Python callers, and not for NaN.
        for field in dataclasses.fields(self):
            value, (low, high) = getattr(self, field.name), field.metadata["bounds"]
            if value is not None and low is not None and not low <= value <= (value if high is None else high):
                allowed = f"at least {low}" if high is None else f"from {low} to {high}"
                raise UserError(f"{spell(field.name)} must be {allowed}, not {value}")
        if self.no_python and (self.module or self.python) and not self.run_path:
            raise UserError(f"--no-python cannot go with {'-m' if self.module else '--python'}; drop one of them")
        if self.devices != "1" and (self.nproc_per_node is not None or self.virtual_local_rank):
            other = "--virtual-local-rank" if self.virtual_local_rank else "--nproc-per-node"
            raise UserError(f"{other} cannot go with --devices; drop one of them")
        if self.numa_binding:
            raise UserError("--numa-binding is not supported; --bind-cores pins each rank to neighbouring cores")
        if self.event_log_handler not in (None, "null"):
            raise UserError("--event-log-handler is not supported: the launcher makes no torchelastic events; drop it")
        if self.logs_specs not in (None, "default"):
            raise UserError("--logs-specs plugins are not supported; use --log-dir, --redirects and --tee")


_NAMES = [field.name for field in dataclasses.fields(Options)]
TORCHRUN_FLAGS = tuple(_NAMES[_NAMES.index("nproc_per_node") :])


def spell(name: str) -> str:
    """A field's flag."""
    return "--" + name.replace("_", "-")
