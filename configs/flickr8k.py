"""Flickr8k, from download to sweep, with the model of configs/small.py. It needs the tfds extra.

    captioner train --config=flickr8k

It downloads 1.1 GB. Untested on the full download.
"""

from captioner.config import load
from captioner.settings import override

config = override(load("small"), {"data.annotations": "tfds:flickr8k"})
