"""Generate text with a Llama-style model in each format, and compare quality, bytes and speed.

The exit status is 1 if weight-only int8 is more than 0.5% from the float perplexity, or agrees with
it on under 95% of the tokens. The default texts were written for this by a language model.
"""

import argparse
import functools
import json
import math
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks import timing
from benchmarks.llama import checkpoint, engines
from benchmarks.llama.engines import CONTEXT, STRIDE, WINDOW
from benchmarks.tables import markdown

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three largest cities of France are"
PREFILL, DECODE = 128, 32  # tokens
BATCH = 16  # the most windows that GPTQ calibrates on
JUDGED, LARGEST_CHANGE, LEAST_AGREEMENT = "int8, weight-only", 0.005, 0.95


def decode(engine, start):
    return [token for at in range(start, start + DECODE, STRIDE) for token in engine.decode(at)]


def generate(engine, prompt):
    return [engine.prefill(np.array(prompt, np.int32)), *decode(engine, len(prompt))]


@jax.jit
def _compare(tokens, logits, exact):
    own, exact = (jax.nn.log_softmax(x[:-1]) for x in (logits, exact))
    losses = -own[np.arange(len(own)), tokens[1:]]
    return losses, (jnp.exp(exact) * (exact - own)).sum(1), own.argmax(1) == exact.argmax(1)


def score(engine, windows, exact):
    """The perplexity, and beside the `exact` logits the KL divergence and the share of choices."""
    each = [_compare(x, engine.logits(x), own) for x, own in zip(windows, exact, strict=True)]
    loss, divergence, agreement = np.mean(each, (0, 2), np.float64).tolist()
    return {"perplexity": math.exp(loss), "divergence": divergence, "agreement": agreement}


def speeds(running, tokens, rounds):
    """Tokens a second in prefill and in decoding, with the engines taking turns."""
    prefill = {name: functools.partial(e.prefill, tokens[:PREFILL]) for name, e in running.items()}
    first = timing.race(prefill, rounds)
    then = timing.race(
        {name: functools.partial(decode, e, PREFILL) for name, e in running.items()}, rounds
    )
    return {name: (PREFILL / first[name], DECODE / then[name]) for name in running}


def records(running, scores, rates):
    return {
        name: {
            **scores[name],
            "change": scores[name]["perplexity"] / scores["float32"]["perplexity"] - 1,
            "bytes": engine.nbytes,
            "prefill": rates[name][0],
            "decode": rates[name][1],
        }
        for name, engine in running.items()
    }


def table(results):
    header = [
        "Model",
        "Perplexity",
        "Change",
        "KL",
        "Agreement",
        "MB",
        "Prefill/s",
        "Decode/s",
        "x",
    ]
    form = "{perplexity:.2f} {change:+.2%} {divergence:.3f} {agreement:.1%} {size:.0f} "
    form += "{prefill:.0f} {decode:.1f} {x:.2f}"
    base = results["float32"]["decode"]
    rows = [
        [name, *form.format(size=r["bytes"] / 1e6, x=r["decode"] / base, **r).split()]
        for name, r in results.items()
    ]
    return markdown(header, rows)


def is_close(record):
    return abs(record["change"]) <= LARGEST_CHANGE and record["agreement"] >= LEAST_AGREEMENT


def _read(options):
    from tokenizers import Tokenizer

    texts = {x: x.read_text(encoding="utf-8-sig") for x in (options.text, options.calibration)}
    folder = checkpoint.find(options.model)
    tokenizer = Tokenizer.from_str(
        (folder / "tokenizer.json").read_text(encoding="utf-8")
    ).compile()

    def windows(path, most):
        tokens = np.array(tokenizer.encode(texts[path]).ids, np.int32)
        if len(tokens) < WINDOW:
            raise ValueError(f"{path} has {len(tokens)} tokens, but needs {WINDOW}")
        return tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)[:most]

    prompt = tokenizer.encode(options.prompt).ids
    if not 0 < len(prompt) <= CONTEXT - DECODE:
        raise ValueError(f"the prompt has {len(prompt)} tokens, not 1 to {CONTEXT - DECODE}")
    scored = windows(options.text, 4 if options.quick else None)
    return *checkpoint.load(folder), tokenizer, prompt, scored, windows(options.calibration, BATCH)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for the rows beside float32")
    parser.add_argument("--model", default=MODEL, help=f"a folder or a Hugging Face name ({MODEL})")
    for name, use in (("text", "to score"), ("calibration", "for GPTQ")):
        default = Path(__file__).with_name(f"{name}.txt")
        parser.add_argument(f"--{name}", type=Path, default=default, help=f"a text {use}")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--quick", action="store_true", help="score 1,024 tokens, and time once")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for llama.json")
    return parser


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        wanted = re.compile(f"^float32$|{options.filter}", re.IGNORECASE)
        config, weights, stored, tokenizer, prompt, windows, batch = _read(options)
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install the extra with: pip install '.[llama]'")
    except (OSError, ValueError, re.error, ops.JaxOpsError) as error:
        parser.error(f"cannot run {options.model}: {error}")

    makers = {n: functools.partial(f, config, weights, batch) for n, f in engines.ENGINES.items()}
    if stored:
        makers["as stored"] = functools.partial(engines.as_stored, config, stored, "per_group")
    running, scores, exact = {}, {}, None
    for name in filter(wanted.search, makers):
        print(f"{name}: ", end="", flush=True)
        try:
            running[name] = engine = makers[name]()
        except ImportError as error:
            print(f"skipped: {error} (pip install '.[peers,llama-cpp]')")
            continue
        print(repr(options.prompt + tokenizer.decode(generate(engine, prompt))), flush=True)
        exact = exact or list(map(engine.logits, windows))  # float32 comes first
        scores[name] = score(engine, windows, exact)

    results = records(running, scores, speeds(running, windows[0], 1 if options.quick else 7))
    print(f"\n{options.model}, {windows.size:,} tokens, jax {jax.__version__}\n{table(results)}")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "llama.json").write_text(json.dumps(results))
    if JUDGED in results and not is_close(results[JUDGED]):
        print(f"{JUDGED} is outside the quality bounds.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    timing.keep_freed_memory()
    sys.exit(main())
