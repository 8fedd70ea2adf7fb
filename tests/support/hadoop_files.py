"""Writing Hadoop's XML files, and reading the plainest of them without Hadoop."""

from xml.etree import ElementTree

from yarn_gpu.hadoop.conf import FILES


def entry(key, value, extra=""):
    return f"<property><name>{key}</name><value>{value}</value>{extra}</property>"


def include(href, fallback=None):
    spare = "" if fallback is None else f"<xi:fallback>{fallback}</xi:fallback>"
    return f'<xi:include href="{href}">{spare}</xi:include>'


def document(*entries, encoding="UTF-8"):
    head = f'<?xml version="1.0" encoding="{encoding}"?>\n'
    xinclude = 'xmlns:xi="http://www.w3.org/2001/XInclude"'
    return f"{head}<configuration {xinclude}>{''.join(entries)}</configuration>\n"


def write(path, *entries, encoding="UTF-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(document(*entries, encoding=encoding), encoding)


def read_plain(folder, also=()):
    paths = (folder / name for name in (*FILES, *also) if (folder / name).exists())
    found = (each for path in paths for each in ElementTree.parse(path).iter("property"))
    values = {each.findtext("name"): each.findtext("value").strip() for each in found}
    return {key: value for key, value in values.items() if value}
