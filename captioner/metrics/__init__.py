"""Caption metrics and the PTB tokenizer. Only a metric that runs a model imports JAX."""

from captioner.metrics.api import compare, score
from captioner.metrics.interface import Corpus, Metric

__all__ = ["Corpus", "Metric", "compare", "score"]
