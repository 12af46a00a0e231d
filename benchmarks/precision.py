"""Compare `fit.precision: auto` with `float64` on sentence embeddings and on the tests' ill-conditioned tables.

Run it with python -m benchmarks.precision. It downloads all-MiniLM-L6-v2 (Apache 2.0), and embeds the first lines of
the installed libraries' docstrings. The label of a line is its package.
"""

import ast
import sysconfig
import warnings
from pathlib import Path

import numpy as np

from benchmarks.measure import print_header, print_row
from benchmarks.tables import BENCHMARK_DIRECTORY
from tests.fisher import hard_tables

_MODEL = "Xenova/all-MiniLM-L6-v2"
_LIBRARIES = ("dask", "distributed", "matplotlib", "numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn")
_ROWS = 20_000


def _collect_sentences() -> dict[str, str]:
    """Return the package of each docstring's first line, keyed by that line."""
    root = Path(sysconfig.get_path("purelib"))
    labels = {}
    for path in (path for name in _LIBRARIES for path in sorted((root / name).rglob("*.py"))):
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (docstring := ast.get_docstring(node)):
                labels[docstring.partition("\n")[0]] = ".".join(path.parent.relative_to(root).parts[:2])
    return labels


def _load_embeddings() -> tuple[np.ndarray, np.ndarray]:
    if not (cache_path := BENCHMARK_DIRECTORY / "minilm.npz").exists():
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Padding, Tokenizer

        onnxruntime.disable_telemetry_events()
        labels = dict(list(_collect_sentences().items())[:_ROWS])
        sentences = sorted(labels, key=len)
        pooled_embeddings = []
        tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json")).compile()
        model = onnxruntime.InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx"))
        for start in range(0, len(sentences), 64):
            encodings = tokenizer.encode_batch(sentences[start : start + 64], padding=Padding())
            ids = np.array([encoding.ids for encoding in encodings])
            mask = np.array([encoding.attention_mask for encoding in encodings])
            states = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            pooled_embeddings.append((states * mask[..., None].astype(np.float32)).sum(axis=1))
        x = np.concatenate(pooled_embeddings)
        order = np.random.default_rng(0).permutation(len(sentences))
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        np.savez(cache_path, x=x[order], y=np.array([labels[sentence] for sentence in sentences])[order])
    with np.load(cache_path) as arrays:
        return arrays["x"], arrays["y"]


def print_comparison(name: str, x: np.ndarray, y: np.ndarray) -> None:
    fast_fit, exact_fit = (hard_tables.fit_in_memory(x, y, precision) for precision in ("auto", "float64"))
    if isinstance(exact_fit.model, str):
        print_row(name, "rejected", "", "", "yes" if fast_fit.model == exact_fit.model else "NO")
        return
    errors = (f"{error:.0e}" for error in hard_tables.compute_errors(fast_fit.model, exact_fit.model, x))
    print_row(
        name,
        "float32" if fast_fit.is_fast else "float64",
        *errors,
        "yes" if fast_fit.warnings == exact_fit.warnings else "NO",
    )


def main() -> None:
    print_header("Table", "Products", "Eigenvalues", "Scores", "Same rank and warnings")
    x, y = _load_embeddings()
    print_comparison(f"MiniLM embeddings: {len(x):,} by {x.shape[1]}, {len(set(y))} classes", x, y)
    for transform in (*hard_tables.FLOAT32_TRANSFORMS, *hard_tables.OTHER_TRANSFORMS, *hard_tables.REJECTED_TRANSFORMS):
        print_comparison(transform.__name__.replace("_", " "), *hard_tables.make_rows(transform))


if __name__ == "__main__":
    main()
