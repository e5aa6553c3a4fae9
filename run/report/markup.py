"""Builds XML and HTML as a tree, so that no text from a file or a kernel can become markup."""

from xml.etree.ElementTree import Element

from kernelgate.terminal import printable


def tag(name: str, /, *children: Element | str, **attributes: str) -> Element:
    """Strings are the lines of its text. A trailing _ frees a name, as in `class_`."""
    element = Element(name, {key.rstrip("_"): printable(text) for key, text in attributes.items()})
    element.text = "\n".join(printable(child) for child in children if isinstance(child, str))
    element.extend(child for child in children if not isinstance(child, str))
    return element
