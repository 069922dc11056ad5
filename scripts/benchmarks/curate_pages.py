"""Measures how much prose and navigation is extracted from web pages, compared with resiliparse.

    python scripts/benchmarks/curate_pages.py PAGES.jsonl.gz    # records with an `html` field

The peer is resiliparse's `main_content` mode. Prose is the paragraphs of over 100 characters
outside menus and footers. A menu link counts as extracted when it is a line of the text and is not
also a heading.
"""

import sys
from collections import Counter
from functools import partial

from harness import iter_gzipped_jsonl
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from jaxllm.curate.extract import extract_page_text

MENU_SELECTOR = ":is(nav, [role=navigation], .docnav, .menu, footer, #footer)"
EXTRACTORS = {
    "jaxllm": extract_page_text,
    "resiliparse": partial(extract_plain_text, main_content=True),
}


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def count_extracted_content(html: str, extracted_text: str) -> Counter[str]:
    """Compares a page with the text that was extracted from it.

    Returns:
        The page's numbers of `prose` characters and menu `links`, and as `extracted_prose` and
        `extracted_links` how many of them are in `extracted_text`.
    """
    counts: Counter[str] = Counter()
    body = HTMLTree.parse(html).body
    for node in body.query_selector_all("script, style, .mwe-math-element")[:]:
        node.remove()
    compact_text = remove_whitespace(extracted_text)
    for node in body.query_selector_all("p, div.para")[:]:
        paragraph = remove_whitespace(node.text)
        if len(paragraph) > 100 and node.closest(MENU_SELECTOR) is None:
            counts["prose"] += len(paragraph)
            if paragraph[:40] in compact_text or paragraph[-40:] in compact_text:
                counts["extracted_prose"] += len(paragraph)

    link_nodes = body.query_selector_all(f"{MENU_SELECTOR} a")[:]
    heading_nodes = body.query_selector_all("h1, h2, h3, h4")[:]
    links = {remove_whitespace(node.text) for node in link_nodes} - {""}
    links -= {remove_whitespace(node.text).rstrip("¶") for node in heading_nodes}
    extracted_lines = set(map(remove_whitespace, extracted_text.splitlines()))
    counts["links"] = len(links)
    counts["extracted_links"] = len(links & extracted_lines)
    return counts


def main() -> None:
    pages = [record["html"] for record in iter_gzipped_jsonl(sys.argv[1])]
    for name, extract_text in EXTRACTORS.items():
        counts: Counter[str] = Counter()
        for page in pages:
            counts.update(count_extracted_content(page, extract_text(page)))
        print(
            f"{name}: {counts['extracted_prose'] / counts['prose']:.1%} of the prose, "
            f"{counts['extracted_links']} of {counts['links']:,} menu links, {len(pages)} pages"
        )


if __name__ == "__main__":
    main()
