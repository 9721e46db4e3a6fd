"""A tiny random decoder in each layout that exporters write, and a plain loop around ONNX Runtime as its judge."""

import json

import numpy as np
import onnxruntime

from tests.support.helpers import normal, write_onnx

LAYOUTS = ("cache", "no cache", "merged", "genai")
WORDS = ["<unk>", "<end>", "user", "assistant", "system", *"abcdefghijklmnopqrs"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content | trim }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
_HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
_PROJECTIONS = """
    ["/model/layers.0/{attn}/q_proj/MatMul"] q# = MatMul(x, wq)
    ["/model/layers.0/{attn}/k_proj/MatMul"] k# = MatMul(x, wk)
    ["/model/layers.0/{attn}/v_proj/MatMul"] v# = MatMul(x, wv)"""
_HEADS = """
    q4# = Reshape(q#, four) qt# = Transpose<perm = [0, 2, 1, 3]>(q4#)
    k4# = Reshape(k#, two) kt# = Transpose<perm = [0, 2, 1, 3]>(k4#)
    v4# = Reshape(v#, two) vt# = Transpose<perm = [0, 2, 1, 3]>(v4#)"""
_ATTENTION = """
    ks# = Shape(keys#) lead# = Slice(ks#, i0, i2) rest# = Slice(ks#, i2, i4) b# = Slice(ks#, i0, i1)
    five# = Concat<axis = 0>(lead#, i2, rest#) all# = Concat<axis = 0>(b#, i4, rest#)
    ku# = Unsqueeze(keys#, i2) ke# = Expand(ku#, five#) kr# = Reshape(ke#, all#)
    vu# = Unsqueeze(values#, i2) ve# = Expand(vu#, five#) vr# = Reshape(ve#, all#)
    kk# = Transpose<perm = [0, 1, 3, 2]>(kr#) kh# = Mul(kk#, scale) s# = MatMul(qt#, kh#)
    total# = Gather(ks#, n2) slots# = Range(n0, total#, n1) rows# = Unsqueeze(position_ids, odd)
    sees# = LessOrEqual(slots#, rows#) m# = Unsqueeze(attention_mask, middle) real# = Cast<to = 9>(m#)
    both# = And(sees#, real#) masked# = Where(both#, s#, lowest) p# = Softmax(masked#) a# = MatMul(p#, vr#)
    at# = Transpose<perm = [0, 2, 1, 3]>(a#) joined# = Reshape(at#, flat)"""
_END = """
    ["/model/layers.0/{attn}/o_proj/MatMul"] o# = MatMul(joined#, wo) h# = Add(x, o#)
    ["/lm_head/MatMul"] logits# = MatMul(h#, head)"""
_JOINS = " keys# = Concat<axis = 2>(past_key, kt#) values# = Concat<axis = 2>(past_value, vt#)"
_ALONE = " keys# = Identity(kt#) values# = Identity(vt#)"
_GENAI = """
    ["/model/layers.0/attn/qkv_proj/MatMul"] qkv = MatMul(x, wqkv)
    sums = ReduceSum(attention_mask, i1) last = Sub(sums, i1) lasts = Cast<to = 6>(last)
    sizes = Shape(attention_mask) count = Gather(sizes, n1) total = Cast<to = 6>(count)
    joined, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
        qkv, "", "", past_key, past_value, lasts, total, cos, sin)"""


def _text(layout):
    inputs = [
        "int64[b, t] input_ids",
        "int64[b, all] attention_mask",
        *["int64[b, t] position_ids"] * (layout != "genai"),
    ]
    outputs = ["float[b, t, 24] logits"]
    start = "e = Gather(table, input_ids) place = Gather(places, position_ids) x = Add(e, place)"
    if layout != "no cache":
        inputs += [f"float[b, 2, past, 16] past_{side}" for side in ("key", "value")]
        outputs += [f"float[b, 2, all, 16] present_{side}" for side in ("key", "value")]
    body, end = (
        _PROJECTIONS + _HEADS + "{}" + _ATTENTION + _END,
        " present_key = Identity(keys) present_value = Identity(values)",
    )
    body = body.replace("{attn}", "self_attn")
    if layout == "genai":
        nodes = "x = Gather(table, input_ids)" + _GENAI + _END.replace("{attn}", "attn").replace("#", "") + end
    elif layout == "merged":
        inputs.append("bool[1] use_cache_branch")
        branch = "g# () => (logits#, keys#, values#) { " + body + " }"
        then, otherwise = (
            branch.replace("{}", _JOINS).replace("#", "_1"),
            branch.replace("{}", _ALONE).replace("#", "_0"),
        )
        choice = f"If<then_branch = {then}, else_branch = {otherwise}>(use_cache_branch)"
        nodes = f"{start} logits, present_key, present_value = {choice}"
    else:
        nodes = (
            start
            + body.replace("{}", _JOINS if layout == "cache" else _ALONE).replace("#", "")
            + end * (layout == "cache")
        )
    return f"{_HEADER} decoder ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {nodes} }}"


def write_decoder(folder, layout, template=TEMPLATE, context=600):
    folder.mkdir(exist_ok=True)
    shapes = {"wq": (64, 64), "wk": (64, 32), "wv": (64, 32), "wo": (64, 64), "head": (64, 24)}
    arrays = {name: normal(*shape, seed=seed) / 5 for seed, (name, shape) in enumerate(shapes.items())}
    arrays["head"][:, :2] *= [0, 0.6]  # so that it seldom stops
    arrays |= {
        "table": normal(24, 64),
        "places": normal(context, 64),
        "wqkv": np.hstack([arrays[f"w{n}"] for n in "qkv"]),
    }
    angles = np.arange(context)[:, None] * 0.5 ** np.arange(8)
    arrays |= {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
    arrays |= {f"i{n}": np.array([n]) for n in (0, 1, 2, 4)} | {f"n{n}": np.array(n) for n in range(3)}
    sizes = {"four": [0, 0, 4, 16], "two": [0, 0, 2, 16], "flat": [0, 0, 64], "odd": [1, 3], "middle": [1, 2]}
    arrays |= {name: np.array(value) for name, value in sizes.items()}
    arrays |= {"scale": np.array(0.25, np.float32), "lowest": np.array(-1e30, np.float32)}
    text = _text(layout)
    used = {name: array for name, array in arrays.items() if f" {name})" in text or f"{name}," in text}
    model = {"type": "WordLevel", "vocab": {word: place for place, word in enumerate(WORDS)}, "unk_token": "<unk>"}
    files = {
        "tokenizer.json": {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model},
        "tokenizer_config.json": {"eos_token": "<end>", "chat_template": template},
        "config.json": {"max_position_embeddings": context},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return write_onnx(folder / "model.onnx", text, **used)


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def judged_logits(path, ids):
    """For each token, of one run over all of them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session, empty = onnxruntime.InferenceSession(path, options), np.zeros((1, 2, 0, 16), np.float32)
    feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    feeds |= {"position_ids": np.arange(len(ids))[None], "use_cache_branch": np.array([False])}
    return session.run(["logits"], {item.name: feeds.get(item.name, empty) for item in session.get_inputs()})[0][0]


def judged_answer(path, prompt, count):
    ids = ids_of(prompt)
    for _ in range(count):
        if (token := int(judged_logits(path, ids)[-1].argmax())) == WORDS.index("<end>"):
            break
        ids.append(token)
    return " ".join(WORDS[token] for token in ids[len(prompt.split()) :])
