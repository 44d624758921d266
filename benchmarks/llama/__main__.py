"""Generate text with a Llama-style model in each format, and compare quality, bytes and speed.

The exit status is 1 if weight-only int8 is more than 0.5% from the float perplexity, or agrees with
it on under 95% of the tokens. The default text was written for this by a language model.
"""

import argparse
import functools
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np

import jax_ops as ops
from benchmarks import timing
from benchmarks.llama import checkpoint, engines
from benchmarks.llama.engines import CONTEXT, STRIDE, WINDOW
from benchmarks.tables import markdown

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three largest cities of France are"
PREFILL, DECODE = 128, 32  # tokens
JUDGED, LARGEST_CHANGE, LEAST_AGREEMENT = "int8, weight-only", 0.005, 0.95


def decode(engine, start):
    return [token for at in range(start, start + DECODE, STRIDE) for token in engine.decode(at)]


def generate(engine, prompt):
    return [engine.prefill(np.array(prompt, np.int32)), *decode(engine, len(prompt))]


def score(engine, windows):
    """The perplexity, and the model's own choice after each token."""
    losses, choices = [], []
    for tokens in windows:
        logits = engine.logits(tokens)[:-1]
        losses.append(jax.nn.logsumexp(logits, 1) - logits[np.arange(len(logits)), tokens[1:]])
        choices.append(logits.argmax(1))
    return float(np.exp(np.mean(losses, dtype=np.float64))), np.array(choices)


def speeds(running, tokens, rounds):
    """Tokens a second in prefill and in decoding, with the engines taking turns."""
    prefill = {name: functools.partial(e.prefill, tokens[:PREFILL]) for name, e in running.items()}
    first = timing.race(prefill, rounds)
    then = timing.race(
        {name: functools.partial(decode, e, PREFILL) for name, e in running.items()}, rounds
    )
    return {name: (PREFILL / first[name], DECODE / then[name]) for name in running}


def records(running, scores, rates):
    perplexity, choices = scores["float32"]
    return {
        name: {
            "perplexity": scores[name][0],
            "change": scores[name][0] / perplexity - 1,
            "agreement": float(np.mean(scores[name][1] == choices)),
            "bytes": engine.nbytes,
            "prefill": rates[name][0],
            "decode": rates[name][1],
        }
        for name, engine in running.items()
    }


def table(results):
    header = ["Model", "Perplexity", "Change", "Agreement", "MB", "Prefill/s", "Decode/s", "x"]
    form = "{perplexity:.2f} {change:+.2%} {agreement:.1%} {size:.0f} {prefill:.0f} {decode:.1f}"
    form += " {x:.2f}"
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

    text = options.text.read_text(encoding="utf-8-sig")
    folder = checkpoint.find(options.model)
    tokenizer = Tokenizer.from_str(
        (folder / "tokenizer.json").read_text(encoding="utf-8")
    ).compile()
    tokens, prompt = (tokenizer.encode(x).ids for x in (text, options.prompt))
    if len(tokens) < WINDOW:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs {WINDOW}")
    if not 0 < len(prompt) <= CONTEXT - DECODE:
        raise ValueError(f"the prompt has {len(prompt)} tokens, not 1 to {CONTEXT - DECODE}")
    windows = np.array(tokens[: len(tokens) // WINDOW * WINDOW], np.int32).reshape(-1, WINDOW)
    return *checkpoint.load(folder), tokenizer, prompt, windows[: 4 if options.quick else None]


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex for the rows beside float32")
    parser.add_argument("--model", default=MODEL, help=f"a folder or a Hugging Face name ({MODEL})")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("text.txt"))
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--quick", action="store_true", help="score 1,024 tokens, and time once")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for llama.json")
    return parser


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        wanted = re.compile(f"^float32$|{options.filter}", re.IGNORECASE)
        config, stored, tokenizer, prompt, windows = _read(options)
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install the extra with: pip install '.[llama]'")
    except (OSError, ValueError, re.error, ops.JaxOpsError) as error:
        parser.error(f"cannot run {options.model}: {error}")

    weights = engines.in_floats(stored)
    makers = {name: functools.partial(f, config, weights) for name, f in engines.ENGINES.items()}
    if engines.is_quantized(stored):
        makers["as stored"] = functools.partial(engines.ours, config, stored, "per_group")
    running, scores = {}, {}
    for name in filter(wanted.search, makers):
        print(f"{name}: ", end="", flush=True)
        try:
            running[name] = engine = makers[name]()
        except ModuleNotFoundError as error:
            print(f"skipped: {error} (pip install '.[peers]')")
            continue
        print(repr(options.prompt + tokenizer.decode(generate(engine, prompt))), flush=True)
        scores[name] = score(engine, windows)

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
