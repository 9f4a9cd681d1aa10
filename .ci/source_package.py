"""Unpacks a source package from pip's index. `pip download` would build it first."""

import io
import os
import re
import subprocess
import sys
import tarfile
from urllib.parse import urljoin
from urllib.request import urlopen

name, version, folder = sys.argv[1:]
configured = subprocess.run([sys.executable, "-m", "pip", "config", "get", "global.index-url"], capture_output=True)
index = os.environ.get("PIP_INDEX_URL") or configured.stdout.decode().strip()
if not index:
    from pip._internal.models.index import PyPI

    index = PyPI.simple_url
page = f"{index.rstrip('/')}/{name}/"
links = re.findall(r'href="([^"]+)"', urlopen(page).read().decode())
link = next(own for own in links if f"/{name}-{version}.tar.gz" in own)
with tarfile.open(fileobj=io.BytesIO(urlopen(urljoin(page, link)).read())) as package:
    package.extractall(folder, filter="data")
