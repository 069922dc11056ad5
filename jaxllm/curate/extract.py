"""Extracts the main text of web pages and PDF files."""

import re
from collections.abc import Sequence

import pypdfium2
import webencodings
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import detect_encoding
from resiliparse.parse.html import ElementNode, HTMLTree

MAX_PAGE_LENGTH = 1 << 24  # characters or bytes, whichever the page is given in
MAX_PDF_BYTES = 1 << 29
# Deeper blocks are kept without inspection, which bounds the time on a page of unclosed tags.
_MAX_DEPTH = 64
_NON_CONTENT_SELECTOR = (
    "script, style, template, noscript, iframe, svg, nav, dialog, button, select, label, [hidden], "
    "footer:not(blockquote > *), "  # in a quotation, the footer names the author
    "[aria-hidden=true], [role=navigation], [role=banner], [role=contentinfo], [role=search], "
    "[role=menu], [role=dialog], [style*='display:none'], [style*='display: none'], "
    "body > header, a.headerlink, .mw-editsection, .mw-jump-link, .skip-link"
)
# These elements may self-close in XHTML. Parsed as HTML, they would contain the rest of the page.
_SELF_CLOSED = re.compile(r"<(?:title|script|style|textarea|iframe)\b[^<>]*/>")
_BLOCKS = {"div", "section", "header", "aside", "ul", "ol", "dl", "table", "form", "center", "menu"}
_BOILERPLATE_NAME = re.compile(
    r"(?<![a-z])([a-z]*nav|navbar|navigation|menu|mainmenu|footer|masthead|breadcrumbs?|cookies?|"
    r"share|social|toc|pagination|newsletter|advert|ads|noprint|jump|tagline)(?![a-z])"
)


class ExtractionError(Exception):
    """A document's text cannot be extracted. It is removed as unreadable, and the job continues."""


def extract_page_text(page: str | bytes, charset: str | None = None) -> str:
    """Extracts the main text of an HTML page.

    resiliparse's `main_content` option drops lists and boxes of real content, so this module
    detects the boilerplate itself.

    Args:
        page: The HTML.
        charset: The encoding that the HTTP header declares, if `page` is bytes.

    Raises:
        ExtractionError: The page is longer than `MAX_PAGE_LENGTH`.
    """
    if len(page) > MAX_PAGE_LENGTH:
        raise ExtractionError(f"the page is longer than {MAX_PAGE_LENGTH:,} characters")
    html = page if isinstance(page, str) else _decode_page(page, charset)
    if html.startswith("<?xml"):
        html = _SELF_CLOSED.sub("", html)
    tree = HTMLTree.parse(html)
    body = tree.body
    if body is None:
        return ""
    for formula in _select_nodes(body, "img[class*=math][alt]"):
        text_node = tree.create_text_node(formula.getattr("alt") or "")
        if text_node is not None:
            formula.replace_with(text_node)
    for node in _select_nodes(body, _NON_CONTENT_SELECTOR):
        node.remove()

    root = body
    main = body.query_selector("main, [role=main]")
    if main is not None and _count_characters(main) > _count_characters(body) / 4:
        root = main
    heading = root.query_selector("h1")
    title = "" if heading is None else " ".join((heading.text or "").split())
    _remove_boilerplate(root, _count_characters(root), 0)
    text = extract_plain_text(root.html, list_bullets=False, alt_texts=False)
    text = text.replace("\xa0", " ").strip()
    # The title is often in a block of links, and is then removed with it.
    if text and title and root.query_selector("h1") is None:
        return f"{title}\n\n{text}"
    return text


def decode_plain_text(content: bytes, charset: str | None) -> str:
    if len(content) > MAX_PAGE_LENGTH:
        raise ExtractionError(f"the text is longer than {MAX_PAGE_LENGTH:,} bytes")
    return _decode_page(content, charset).replace("\r\n", "\n")


def _decode_page(page: bytes, charset: str | None) -> str:
    """Decodes a page. A byte-order mark takes precedence over all other evidence."""
    # A page that was converted to UTF-8 often still declares its original encoding.
    if page.decode(errors="ignore").encode() == page:
        charset = "utf-8"
    encoding = webencodings.lookup(charset or "")
    if encoding is None:
        encoding = webencodings.lookup(detect_encoding(page, from_html_meta=True) or "")
    if encoding and encoding.name == "gbk":  # browsers decode GBK as its superset
        encoding = webencodings.lookup("gb18030")
    text, _ = webencodings.decode(page, encoding or "utf-8")
    return text


def _select_nodes(node: ElementNode, selector: str) -> Sequence[ElementNode]:
    # The slice is a copy. Iterating over resiliparse's own list takes quadratic time.
    return node.query_selector_all(selector)[:]


def _count_characters(node: ElementNode) -> int:
    return len("".join((node.text or "").split()))


def _has_heading_as_id(node: ElementNode) -> bool:
    """Recognizes a section of a manual, so that one about cookies is not taken for a banner."""
    heading = node.query_selector("h2, h3, h4, h5, h6")
    if heading is None or "section" not in (node.tag, *(node.class_name or "").split()):
        return False
    heading_words = re.findall(r"[a-z]+", (heading.text or "").lower())
    id_words = re.findall(r"[a-z]+", (node.id or "").lower())
    return bool(id_words) and heading_words == id_words


def _is_boilerplate(node: ElementNode, page_character_count: int) -> bool:
    """Returns whether a block is mostly links, or is small and has a boilerplate class or id."""
    character_count = _count_characters(node)
    if character_count >= page_character_count / 3:
        max_link_density = 0.9
    elif _BOILERPLATE_NAME.search(
        f"{node.class_name} {node.id}".lower()
    ) and not _has_heading_as_id(node):
        return True
    elif node.tag in ("aside", "header"):
        max_link_density = 0.3
    else:
        max_link_density = 0.7
    link_character_count = sum(map(_count_characters, _select_nodes(node, "a[href]")))
    return link_character_count > character_count * max_link_density


def _remove_boilerplate(parent: ElementNode, page_character_count: int, depth: int) -> None:
    for node in parent.children[:]:
        if node.tag in _BLOCKS and _is_boilerplate(node, page_character_count):
            node.remove()
        elif depth < _MAX_DEPTH and node.tag not in ("p", "pre"):
            _remove_boilerplate(node, page_character_count, depth + 1)


def extract_pdf_text(content: bytes, charset: str | None = None) -> str:
    if len(content) > MAX_PDF_BYTES:
        raise ExtractionError(f"the file is larger than {MAX_PDF_BYTES:,} bytes")
    try:
        with pypdfium2.PdfDocument(content) as document:
            pages = []
            for page in document:
                pages.append(page.get_textpage().get_text_bounded().strip())
                page.close()
    except pypdfium2.PdfiumError as error:
        raise ExtractionError(str(error)) from None
    text = "\n\n".join(pages).replace("\r\n", "\n")
    # PDFium marks the hyphen of a word that is broken across lines with a control character.
    return re.sub("[\x02\ufffe]\n?", "", text).strip()
