"""Scores captions with pycocoevalcap: `python -m benchmarks.peers.coco RESULTS REFERENCES`.

It runs the default metrics of `captioner eval score`, which exclude METEOR and SPICE.
"""

import json
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


def tokenize_entries(entries: list[dict]) -> dict[int, list[str]]:
    entries_by_image = defaultdict(list)
    for entry in entries:
        entries_by_image[entry["image_id"]].append(entry)
    return PTBTokenizer().tokenize(entries_by_image)


if __name__ == "__main__":
    results, references = (json.loads(Path(path).read_bytes()) for path in sys.argv[1:])
    with ThreadPoolExecutor() as pool:  # each call waits for a Java process
        corpora = list(pool.map(tokenize_entries, [references["annotations"], results]))
    bleu_scores = Bleu(4).compute_score(*corpora, verbose=0)[0]
    scores = {f"bleu{order}": score for order, score in enumerate(bleu_scores, 1)}
    scores["rouge_l"] = Rouge().compute_score(*corpora)[0]
    scores["cider"] = Cider().compute_score(*corpora)[0]
    print(json.dumps({name: 100 * score for name, score in scores.items()}))
