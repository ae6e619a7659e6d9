"""Writes data/transformer.json: a transformer's ops, with what PyTorch computes for them.

Each op is a case by itself, and one more inside an If in the body of a While.
"""

import json
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def encode(tensor):
    data = [float(f"{x:.11g}") if isinstance(x, float) else x for x in tensor.flatten().tolist()]
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "data": data}


def numbers(*shape):
    """With two decimals, and no two alike."""
    return (torch.randperm(400)[: torch.Size(shape).numel()].double() / 100 - 2).reshape(shape)


def attention(heads=1, causal=False, scale=None):
    def run(q, k, v, mask=None):
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(-2, -3) for x in (q, k, v))
        is_causal = causal and mask is None
        if mask is not None:
            mask = (mask.tril() if causal else mask).unsqueeze(-3)
        with sdpa_kernel(SDPBackend.MATH):  # The others have no second derivative.
            y = functional.scaled_dot_product_attention(q, k, v, mask, 0, is_causal, scale=scale)
        return y.transpose(-2, -3).flatten(-2)

    return run


def ops():
    """Each is an op, its attributes, its inputs and PyTorch's function."""
    x, scale, offset = numbers(2, 2, 3), numbers(3), numbers(3)
    own = [numbers(2, 3, 4), numbers(2, 3, 4), numbers(2, 3, 2)]
    cross = [numbers(2, 2, 2), numbers(2, 3, 2), numbers(2, 3, 1)]
    mask = torch.tensor([[0, 1, 1], [1, 0, 1], [1, 1, 0]]).bool()  # The first query sees nothing.
    padding = torch.tensor([[[1, 1, 0]], [[1, 1, 1]]]).bool()
    pair = [torch.tensor([1.0, 2, 3]).double(), torch.tensor([[2.0], [3]]).double()]
    causal = {"heads": 2, "causal": True}
    return [
        ("LayerNorm", {}, [x, scale, offset], lambda x, a, b: functional.layer_norm(x, [3], a, b)),
        ("RmsNorm", {"epsilon": 0.1}, [x, scale], lambda x, a: functional.rms_norm(x, [3], a, 0.1)),
        ("Attention", {}, cross, attention()),
        ("Attention", causal, own, attention(**causal)),
        ("Attention", causal, [*own, mask], attention(**causal)),
        ("Attention", {"scale": 0.3}, [*cross, padding], attention(scale=0.3)),
        ("Linear", {}, [x, numbers(3, 2), numbers(2)], lambda x, w, b: x @ w + b),
        ("Linear", {}, [scale, numbers(3, 2)], torch.matmul),
        ("ArgMax", {}, [x], lambda x: x.argmax(-1)),
        ("ArgMax", {"axis": 1}, [x], lambda x: x.argmax(1)),
        ("TopK", {"k": 2}, [x], lambda x: x.topk(2).values),
        ("TakeAlong", {}, [x[0], torch.tensor([[2, 2], [0, 1]])], lambda x, i: x.gather(-1, i)),
        ("CumSum", {}, [x], lambda x: x.cumsum(-1)),
        ("CumSum", {"reverse": True}, [x], lambda x: x.flip(-1).cumsum(-1).flip(-1)),
        ("Positions", {"axis": -1}, [x], lambda x: torch.arange(x.shape[-1])),
        ("LessEqual", {}, pair, torch.le),
        ("GreaterEqual", {}, pair, torch.ge),
        ("NotEqual", {}, pair, torch.ne),
    ]


def node(op, inputs, *outputs, **attrs):
    return {"op": op, "inputs": inputs, "outputs": outputs, "attrs": attrs}


def function(params, nodes, outputs):
    return {"params": params, "nodes": nodes, "outputs": outputs}


def in_control_flow(nodes, names):
    """Adds up three iterations, of which the first two run the nodes and the last adds nothing."""
    state = ["i", "sum", *names]
    one, two, three = (node("Const", [], f"c{n}", value=encode(torch.tensor(n))) for n in (1, 2, 3))
    branch = node("If", ["early", *state[1:]], "next", then_branch="add", else_branch="keep")
    step = [one, two, node("Less", ["i", "c2"], "early"), branch, node("Add", ["i", "c1"], "j")]
    functions = {
        "add": function(state[1:], [*nodes, node("Add", ["sum", "y"], "more")], ["more"]),
        "keep": function(state[1:], [], ["sum"]),
        "test": function(state, [three, node("Less", ["i", "c3"], "go")], ["go"]),
        "step": function(state, step, ["j", "next", *names]),
    }
    return functions, [node("While", state, "count", "y", cond="test", body="step")]


def make_case(op, attrs, tensors, peer, nested):
    inputs = {
        f"x{i}": x.clone().requires_grad_(x.is_floating_point()) for i, x in enumerate(tensors)
    }
    y = peer(*inputs.values())
    wrt = [name for name, x in inputs.items() if x.requires_grad and y.requires_grad]
    functions = {}
    nodes = [node(op, list(inputs), "raw", **attrs), node("Cast", ["raw"], "y", to="float64")]
    y = y.double()
    if nested:
        functions, nodes = in_control_flow(nodes, list(inputs))
        inputs |= {"i": torch.tensor(0), "sum": torch.zeros_like(y)}
        y = 2 * y

    upstream, sources = numbers(*y.shape), [inputs[name] for name in wrt]
    gradients = torch.autograd.grad(y, sources, upstream, create_graph=True) if wrt else []
    expect = {
        "value": encode(y),
        "gradients": [{"kind": "dense", "value": encode(g)} for g in gradients],
    }
    case = {
        "name": f"{op} {attrs}, {len(tensors)} inputs" + (", nested" if nested else ""),
        "source": "pytorch",
        "inputs": {name: encode(x) for name, x in inputs.items()},
        "functions": functions,
        "nodes": nodes,
        "output": "y",
        "wrt": wrt,
        "upstream": encode(upstream),
        "tolerance": 1e-9,
        "expect": expect,
    }
    if any(gradient.requires_grad for gradient in gradients):
        directions = [numbers(*x.shape) for x in sources]
        product = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
        second = torch.autograd.grad(product, sources, materialize_grads=True)
        case["directions"] = [encode(direction) for direction in directions]
        expect["second_gradients"] = [encode(gradient) for gradient in second]
    return case


def main():
    torch.manual_seed(1)
    cases = [make_case(*op, nested) for op in ops() for nested in (False, True)]
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (Path(__file__).parent / "data" / "transformer.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
