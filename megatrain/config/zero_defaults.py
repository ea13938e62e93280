"""megatrain's defaults for ZeRO, where they differ from DeepSpeed's. The engine and `plan` share them."""

from typing import Any

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.settings import EngineSettings

# Up to this many replicas, ZeRO-3 on GPUs sends each 16-bit gradient straight to its owner. With more, a ring in fp32
# asks less of the network between hosts.
MOST_THAT_EXCHANGE = 8

# DeepSpeed's own bucket has 500M elements, however small the model, and several copies of it exist at once.
_CPU_BUCKET = 5_000_000
_GPU_BUCKET = 2**25
_REPLICAS_FOR_A_BUCKET = 32  # more of them get larger buckets, so that each one's part stays worth a message


def bucket_elements(replicas: int) -> int:
    return _GPU_BUCKET * max(1, replicas // _REPLICAS_FOR_A_BUCKET)


def zero_section(users: DeepSpeedJson, engine: EngineSettings, on_cpu: bool, replicas: int) -> dict[str, Any]:
    """Return the user's "zero_optimization" with the run's stage, and these defaults for what it leaves open."""
    stage = engine.zero_stage
    given = users.rest.get("zero_optimization", {})
    defaults: dict[str, Any] = {"reduce_bucket_size": _CPU_BUCKET if on_cpu else bucket_elements(replicas)}
    if not on_cpu and replicas > 1 and stage:
        defaults["overlap_comm"] = True
    if stage in (1, 2) and (on_cpu or replicas == 1):
        defaults["reduce_scatter"] = False  # gloo would all-reduce all the same, in a copy of the bucket
    if stage in (1, 2) and replicas == 1 and engine.precision == "fp32" and "offload_optimizer" not in given:
        defaults["contiguous_gradients"] = False  # the buckets serve only to communicate
    if stage == 3 and not (on_cpu or users.offloads("optimizer") or users.offloads("param")):
        defaults["stage3_allgather_sequential"] = True  # weights are gathered into their places, with no copy
        # Its bucket would hold copies in fp32, and many configs ask for it only because DeepSpeed's examples do.
        return defaults | given | {"stage": stage, "contiguous_gradients": False}
    return defaults | given | {"stage": stage}
