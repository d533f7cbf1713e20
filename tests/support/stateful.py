"""Small models that feed their outputs back, faults to plant in them, and the plain loops that drive them."""

import numpy as np
from onnx import numpy_helper

from support import parse

VOCABULARY, WIDTH, LAYERS = 96, 16, 2
WINDOW = 12  # tokens, for the faults `window` and `cut`
# For each fault: the tensor at fault, the step at which it errs, and the first step whose logits show that,
# for a prompt of five tokens.
FAULTS = {
    "offset": ("shifted", 1, 1),
    "swap": ("present.1.key", 0, 1),
    "cut": ("present.1.key", 8, 9),
    "window": ("visible", 8, 8),
    "leak": ("present.0.value", 0, 1),
}
_HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'


def decoder(fault=None, cache="float", grouped=False, noise=0.0):
    """A two-layer decoder with Optimum's interface.

    `cache` is the type of its cache, or None for a model without one. A `grouped` one attends with
    GroupQueryAttention. `noise` is the relative error of its weights.
    """
    parts = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")] if cache else []
    inputs = [
        "int64[batch,new] input_ids",
        "int64[batch,total] attention_mask",
        "int64[batch,new] position_ids",
    ]
    inputs += [f'{cache}[batch,1,past,{WIDTH}] "past_key_values.{part}"' for part in parts]
    outputs = [f"float[batch,new,{VOCABULARY}] logits"]
    outputs += [f'{cache}[batch,1,kept,{WIDTH}] "present.{part}"' for part in parts]
    constants = f"""int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{1}}, int64[1] second = {{2}},
        int64[2] middle = {{1, 2}}, int64 reach = {{{WINDOW}}}, int64[1] tail = {{{-WINDOW}}},
        int64[1] end = {{1000000}}, float blocked = {{-1e9}},
        float scale = {{0.03}}, float kept_share = {{0.98}}"""
    body = [_embedding(fault), _lengths() if grouped else _mask(fault)]
    body += [_layer(layer, fault, cache, grouped) for layer in range(LAYERS)]
    body.append(f"[head] logits = MatMul(x{LAYERS}, head)")
    signature = f"decoder ({', '.join(inputs)}) => ({', '.join(outputs)})"
    model = parse(f"{_HEADER} {signature} <{constants}> {{ {' '.join(body)} }}")
    shapes = {"table": (VOCABULARY, WIDTH), "frequencies": (WIDTH,), "head": (WIDTH, VOCABULARY)}
    shapes |= {f"w{kind}{layer}": (WIDTH, WIDTH) for layer in range(LAYERS) for kind in "qkvo"}
    return _with_weights(model, shapes, noise)


def _embedding(fault):
    shift = """count = Shape<start = 1>(attention_mask) fed = Shape<start = 1>(input_ids)
        later = Greater(count, fed) extra = Cast<to = 7>(later)
        [shift_positions] shifted = Add(position_ids, extra)"""
    return f"""{shift * (fault == "offset")}
        [embed] words = Gather(table, input_ids)
        [places] places = Cast<to = 1>({"shifted" if fault == "offset" else "position_ids"})
        column = Unsqueeze(places, second) angles = Mul(column, frequencies) waves = Sin(angles)
        x0 = Add(words, waves)"""


def _mask(fault):
    window = "near = Less(distance, reach) [window] visible = And(causal, near)"
    return f"""total_shape = Shape<start = 1>(attention_mask) total = Squeeze(total_shape)
        new_shape = Shape<start = 1>(input_ids) new = Squeeze(new_shape) start = Sub(total, new)
        keys = Range(zero, total, one) query_row = Range(start, total, one)
        queries = Unsqueeze(query_row, first) distance = Sub(queries, keys)
        causal = GreaterOrEqual(distance, zero) {window * (fault == "window")}
        real = Cast<to = 9>(attention_mask) spread = Unsqueeze(real, middle)
        [mask] allowed = And({"visible" if fault == "window" else "causal"}, spread)"""


def _lengths():
    return """sums = ReduceSum<keepdims = 0>(attention_mask, first) last = Sub(sums, one)
        lengths = Cast<to = 6>(last) total_shape = Shape<start = 1>(attention_mask)
        wide_total = Squeeze(total_shape) total = Cast<to = 6>(wide_total)"""


def _layer(n, fault, cache, grouped):
    lines = [f"[{kind}{n}] {kind}{n} = MatMul(x{n}, w{kind}{n})" for kind in "qkv"]
    if cache:
        lines += [
            f'old_{part[0]}{n} = Cast<to = 1>("past_key_values.{n}.{part}")' for part in ("key", "value")
        ]
    if grouped:
        lines.append(f"""[attend{n}] mixed{n}, all_k{n}, all_v{n} = com.microsoft.GroupQueryAttention
            <num_heads = 1, kv_num_heads = 1, scale = 0.03>
            (q{n}, k{n}, v{n}, old_k{n}, old_v{n}, lengths, total)""")
    else:
        lines += [f"head_{kind}{n} = Unsqueeze({kind}{n}, first)" for kind in "qkv"]
        for kind in "kv":
            made = (
                f"Concat<axis = 2>(old_{kind}{n}, head_{kind}{n})" if cache else f"Identity(head_{kind}{n})"
            )
            lines.append(f"[append_{kind}{n}] all_{kind}{n} = {made}")
        lines.append(f"""turned{n} = Transpose<perm = [0, 1, 3, 2]>(all_k{n})
            [scores{n}] scores{n} = MatMul(head_q{n}, turned{n}) scaled{n} = Mul(scores{n}, scale)
            [block{n}] masked{n} = Where(allowed, scaled{n}, blocked) shares{n} = Softmax(masked{n})
            [attend{n}] attended{n} = MatMul(shares{n}, all_v{n}) mixed{n} = Squeeze(attended{n}, first)""")
    lines.append(f"[o{n}] o{n} = MatMul(mixed{n}, wo{n}) bent{n} = Tanh(o{n}) x{n + 1} = Add(x{n}, bent{n})")
    for part, other in (("key", "v"), ("value", "k")) if cache else ():
        source = f"all_{other if (fault, n) == ('swap', 1) else part[0]}{n}"
        made = f"Cast<to = {1 if cache == 'float' else 10}>({source})"
        if (fault, n, part) == ("cut", 1, "key"):
            made = f"Slice({source}, tail, end, second)"
        if (fault, n, part) == ("leak", 0, "value"):
            made = f"Mul({source}, kept_share)"
        lines.append(f'[out_{part}{n}] "present.{n}.{part}" = {made}')
    return " ".join(lines)


def detector(leak=0.0, names=("state", "stateN")):
    """A streaming model with a recurrent state and one score, like a voice detector's."""
    state, following = names
    kept = f"[leak] {following} = Mul(fresh, share)" if leak else f"{following} = Identity(fresh)"
    model = parse(f"""detector (float[batch,4] chunk, float[batch,8] {state})
        => (float[batch,1] score, float[batch,8] {following})
        <float share = {{{1 - leak}}}, float slow = {{0.1}}> {{
            heard = MatMul(chunk, wx) recalled = MatMul({state}, wh) both = Add(heard, recalled)
            target = Tanh(both) gap = Sub(target, {state}) move = Mul(gap, slow) fresh = Add({state}, move)
            {kept} raw = MatMul(fresh, wy) score = Sigmoid(raw) }}""")
    return _with_weights(model, {"wx": (4, 8), "wh": (8, 8), "wy": (8, 1)}, 0)


def _with_weights(model, shapes, noise):
    values, errors = np.random.default_rng(0), np.random.default_rng(1)
    for name, shape in shapes.items():
        weight = values.normal(size=shape) * (1 if name in ("table", "frequencies") else 0.4)
        weight *= 1 + noise * errors.normal(size=shape) * name.startswith("w")
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    return model


class Letters:
    """A tokenizer with a token for each printable character."""

    def __init__(self, end=None):
        self.eos_token_id = end

    def encode(self, text):
        return [ord(letter) - 32 for letter in text]

    def decode(self, tokens):
        return "".join(chr(token + 32) for token in tokens)


def session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString() if hasattr(model, "graph") else str(model), options
    )


def plain_steps(loaded, prompt, **constants):
    """A decoder with Optimum's interface in a plain loop: it yields the last logits, and is sent a token."""
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
    inputs, names = (
        {each.name: each for each in loaded.get_inputs()},
        [each.name for each in loaded.get_outputs()],
    )
    cache = {
        name: np.zeros((1, each.shape[1], 0, each.shape[3]), types[each.type])
        for name, each in inputs.items()
        if name.startswith("past_key_values")
    }
    tokens, seen = list(prompt), 0
    while True:
        feed = {
            "input_ids": np.array([tokens[seen:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens), dtype=np.int64)[None],
            "use_cache_branch": np.array([seen > 0]),
        }
        feed = {name: value for name, value in (feed | cache | constants).items() if name in inputs}
        made = dict(zip(names, loaded.run(None, feed), strict=True))
        for name in cache:
            if not (seen and ".encoder." in name):
                cache[name] = made[name.replace("past_key_values", "present")]
        seen = len(tokens) if cache else 0
        tokens.append((yield made["logits"][0, -1].astype(np.float64)))


def plain_loop(a, b, prompt, steps, end=None, **constants):
    """Two sessions on A's tokens. For each step: A's token, B's token, the KL and the largest error."""
    runs, token, rows = [plain_steps(each, prompt, **constants) for each in (a, b)], None, []
    while len(rows) < steps and not (rows and token == end):
        x, y = (run.send(token) for run in runs)
        p, q = (each - each.max() - np.log(np.exp(each - each.max()).sum()) for each in (x, y))
        token = int(x.argmax())
        rows.append((token, int(y.argmax()), float((np.exp(p) * (p - q)).sum()), float(np.abs(x - y).max())))
    return rows
