"""The built-in corpus `sample:python`."""

import json
from pathlib import Path

from jaxllm import storage

SAMPLE_CORPUS_NAME = "sample:python"


def write_sample_corpus() -> Path:
    """Writes Python's language reference, which every installation includes, to the cache.

    Its topics quote each other, so paragraphs are deduplicated. Otherwise validation text would
    leak into the training data.

    Returns:
        The path of a JSON Lines file with one record per topic.
    """
    from pydoc_data.topics import topics

    seen_paragraphs: set[str] = set()
    lines = []
    for _, topic in sorted(topics.items(), key=lambda item: (len(item[1]), item[0])):
        paragraphs = [text for text in topic.split("\n\n") if text not in seen_paragraphs]
        seen_paragraphs.update(paragraphs)
        text = "\n\n".join(paragraphs).strip()
        if text:
            lines.append(json.dumps({"text": text}) + "\n")
    fingerprint = storage.compute_fingerprint(lines)
    path = storage.get_cache_directory("samples") / f"python-reference-{fingerprint[:8]}.jsonl"
    if not path.exists():
        storage.write_text(path, "".join(lines))
    return path
