"""GEMMs with packed weights have the bits of those with the weights that PyTorch decodes."""

import math

import pytest

torch = pytest.importorskip("torch", reason="the operators need PyTorch, which is not installed")

from lockstep.ops import leaf_bounds, pack_weight  # noqa: E402

pytestmark = pytest.mark.slow

ops = torch.ops.lockstep
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
VALUES = {
    "uint4": torch.arange(16.0),
    "uint8": torch.arange(256.0),
    "e2m1": torch.cat([E2M1, -E2M1]),
    "e4m3": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
}


def make(format, n=48, k=576, group=128, phase=0, scale_dtype=torch.bfloat16):
    """pack_weight's arguments, and the weight in float32."""
    torch.manual_seed(0)
    values = VALUES[format]
    codes = torch.randint(len(values), (n, k))
    codes[values[codes].isnan()] = 0
    owners = (phase + torch.arange(k)) // (group or k)
    shape = n, int(owners[-1]) + 1
    scales = ((torch.rand(shape) + 0.5) / values.nan_to_num().max() / 8).to(scale_dtype)
    args = {"codes": codes.byte(), "scales": scales, "group": group, "phase": phase}
    zeros = torch.zeros(shape)
    if format.startswith("uint"):
        args["zeros"] = zeros = torch.randint(len(values), shape, dtype=torch.uint8)
    return args, (values[codes] - zeros[:, owners]) * scales.float()[:, owners]


@pytest.mark.parametrize("format", VALUES)
@pytest.mark.parametrize(
    ("group", "phase", "scale_dtype"),
    [(0, 0, torch.bfloat16), (16, 0, torch.float32), (128, 64, torch.float16)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gemms_have_the_bits_of_the_decoded_weight(
    device, format, group, phase, scale_dtype, dtype
):
    x = torch.randn(5, 576).to(device, dtype)
    for op, n, more in [
        (ops.linear, 48, {"activation": "swiglu"}),
        (ops.linear_tree, 48, {"bounds": leaf_bounds(9, 64)}),
        (ops.logits, 41, {}),
    ]:
        args, decoded = make(format, n, 576, group, phase, scale_dtype)
        weight, layout = pack_weight(format, **args | {"codes": args["codes"].to(device)})
        found = op(x, weight, layout=layout, **more)
        assert found.any() and torch.equal(found, op(x, decoded.to(device, dtype), **more))


@pytest.mark.parametrize(("group", "phase"), [(0, 0), (128, 64)])
def test_an_fp8_input_is_rounded_as_pytorch_rounds_it(device, group, phase):
    args, decoded = make("e4m3", group=group, phase=phase)
    args["codes"] = args["codes"].to(device)
    weight, layout = pack_weight("e4m3", **args, fp8_input=True)
    x = torch.randn(5, 576).half()

    def rounded(leaf):
        top = leaf.float().abs().amax(1, keepdim=True)
        return (leaf * (448 / top)).to(torch.float8_e4m3fn).float() * (top / 448)

    for op, bounds in (ops.linear, None), (ops.linear_tree, leaf_bounds(9, 64)):
        leaves = x.tensor_split(bounds[1:-1] if bounds else [], 1)
        wanted = torch.cat([*map(rounded, leaves)], 1) @ decoded.T
        found = op(x.to(device), weight, bounds, layout=layout).cpu()
        assert (found - wanted).norm() < (x.float() @ decoded.T - wanted).norm() / 10
    with pytest.raises(ValueError, match="FLOAT32 output cannot have fp8_input"):
        ops.logits(x.to(device), weight, layout)
    weight, layout = pack_weight("uint4", **make("uint4")[0], fp8_input=True)
    with pytest.raises(ValueError, match="fp8_input needs E4M3"):
        ops.linear(x, weight, layout=layout)


def test_opcheck(device):
    weight, layout = pack_weight("uint4", **make("uint4")[0])
    args = torch.randn(3, 576).to(device, torch.bfloat16), weight.to(device)
    torch.library.opcheck(ops.linear.default, args, {"layout": layout})


@pytest.mark.parametrize(
    ("format", "name", "value", "message"),
    [
        ("uint4", "codes", 16, "row 47 has a code that is NaN, or does not fit in 4 bits"),
        ("e4m3", "codes", 0x7F, "row 47 has a code that is NaN"),
        ("uint4", "zeros", 16, "a zero point that does not fit"),
        ("e2m1", "scales", math.inf, "a scale that is not finite"),
        ("uint8", "group", 96, "group is 96"),
        ("uint8", "group", 64, r"scales must have the shape \[48, 9\]"),
        ("uint8", "phase", 128, "phase is 128"),
    ],
)
def test_bad_weights_are_refused(device, format, name, value, message):
    args, _ = make(format)
    if isinstance(args[name], int):
        args[name] = value
    else:
        args[name][-1, -1] = value
    with pytest.raises(ValueError, match=message):
        pack_weight(format, **args)


def test_a_layout_must_be_the_weights_own(device):
    x = torch.randn(3, 576).to(device, torch.bfloat16)
    weight, _ = pack_weight("uint4", **make("uint4")[0])
    _, layout = pack_weight("uint8", **make("uint8")[0])
    with pytest.raises(ValueError, match="its layout calls for"):
        ops.linear(x, weight.to(device), layout=layout)
