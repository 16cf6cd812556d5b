"""The built-in hardware profiles. All of them are estimates, whereas `shardwise calibrate` measures real hardware."""

from dataclasses import dataclass

from planner.hardware import Hardware, Rates

#: The share of a GPU's memory that a plan may use. The rest is for CUDA's context, NCCL's buffers and the
#: allocator's overhead.
USABLE_GPU_SHARE = 0.9
#: The share of a machine's memory that a plan may use. The rest is for interpreters, libraries, Ray and the page cache.
USABLE_HOST_SHARE = 0.8

CPU = Hardware(
    name="cpu",
    source=(
        "an estimate: one core of an AMD EPYC as `shardwise calibrate` measured it, "
        "with a network that is as fast as the link within a machine"
    ),
    rates=Rates(
        step_s=1.7e-3,
        column_s=1e-4,
        input_sample_s=1.8e-6,
        input_value_s=3e-9,
        lookup_line_s=5e-8,
        pooled_float_s=1.4e-9,
        update_id_s=6.1e-9,
        update_row_s=1.5e-8,
        flop_s=1.2e-11,
        activation_s=4.4e-9,
        parameter_s=8.3e-9,
        split_bag_s=2.8e-7,
        split_float_s=6.4e-9,
        node_collective_s=8.8e-4,
        node_byte_s=9.2e-10,
        network_collective_s=8.8e-4,
        network_byte_s=9.2e-10,
    ),
)


@dataclass(frozen=True)
class _Datasheet:
    """A GPU's published specifications. The link's bandwidth is for one direction, over NVLink or else PCIe."""

    memory_gb: float
    memory_gb_per_s: float
    fp32_tflop_per_s: float
    link_gb_per_s: float


_DATASHEETS = {
    # sysrqmts.com/gpus/compare/nvidia-a100-sxm4-40-gb-vs-nvidia-tesla-t4; PCIe 3.0 x16 is half of 4.0.
    "t4": _Datasheet(16, 320, 8.1, 16),
    # Memory: baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference. Arithmetic and PCIe 4.0 x16 are the A10's:
    # sysrqmts.com/ru/gpus/compare/nvidia-a10-pcie-vs-nvidia-quadro-rtx-4000.
    "a10g": _Datasheet(24, 600, 31.2, 32),
    # glennklockwood.com/garden/processors/A100, from NVIDIA's datasheet; also PCIe 4.0's 32 GB/s.
    "a100-40g": _Datasheet(40, 1555, 19.5, 300),
    "a100-80g": _Datasheet(80, 2039, 19.5, 300),
    # glennklockwood.com/garden/processors/h100. The H200 differs in memory:
    # inferenceengineering.tech/cheat-sheets/hardware.
    "h100": _Datasheet(80, 3350, 66.9, 450),
    "h200": _Datasheet(141, 4800, 66.9, 450),
}
#: TorchRec's CROSS_NODE_BANDWIDTH, in torchrec/distributed/planner/constants.py: 100 Gbit/s for a machine.
_NETWORK_GB_PER_S = 12.5
# No datasheet gives these four, so they are assumptions.
_SHARE_OF_PEAK = 0.6
_KERNEL_LAUNCH_S = 2e-5
_COLLECTIVE_S = 5e-5
_HOST_STEP_S = 2e-3


def _from_datasheet(name: str, sheet: _Datasheet) -> Hardware:
    """Estimate a GPU's profile from its datasheet.

    All work but the matrix products is assumed to be limited by memory bandwidth, so its rate is the time to read or
    write the bytes that one unit touches.
    """
    byte_s = 1e-9 / (_SHARE_OF_PEAK * sheet.memory_gb_per_s)
    rates = Rates(
        step_s=_HOST_STEP_S,
        column_s=_KERNEL_LAUNCH_S,
        lookup_id_s=8 * byte_s,
        lookup_float_s=4 * byte_s,
        pooled_float_s=8 * byte_s,
        update_id_s=128 * byte_s,  # a radix sort of ids and positions
        update_float_s=4 * byte_s,
        update_line_s=2 * 64 * byte_s,
        own_float_s=24 * byte_s,
        flop_s=1e-12 / (_SHARE_OF_PEAK * sheet.fp32_tflop_per_s),
        activation_s=24 * byte_s,
        parameter_s=40 * byte_s,
        split_id_s=32 * byte_s,
        split_bag_s=16 * byte_s,
        split_float_s=8 * byte_s,
        node_collective_s=_COLLECTIVE_S,
        node_byte_s=1e-9 / (_SHARE_OF_PEAK * sheet.link_gb_per_s),
        network_collective_s=2 * _COLLECTIVE_S,
        network_byte_s=1e-9 / (_SHARE_OF_PEAK * _NETWORK_GB_PER_S),
    )
    source = "an estimate from published specifications, never checked on a GPU"
    return Hardware(name, source, rates, "cuda", int(USABLE_GPU_SHARE * sheet.memory_gb * 1e9))


GPUS = {name: _from_datasheet(name, sheet) for name, sheet in _DATASHEETS.items()}
BUILT_IN = {"cpu": CPU} | GPUS


def gpu_named(name: str) -> Hardware | None:
    """The profile for a name as CUDA, Ray or a cloud writes it, such as `NVIDIA A100-SXM4-80GB`."""
    words = name.lower().replace("-", " ").replace("_", " ").split()
    if "a100" in words:
        return GPUS["a100-80g" if any(word.startswith("80") for word in words) else "a100-40g"]
    for word in words:
        key = "a10g" if word == "a10" else word
        if key in GPUS:
            return GPUS[key]
    return None
