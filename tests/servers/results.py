"""Reads what a run left."""

import json

import pyarrow.parquet as pq

from tests.support import cli


def column(path, name):
    return pq.read_table(path, columns=[name])[name].to_pylist()


def report(path):
    return json.loads(cli("report", path, "--json").stdout)


def codes(document):
    return {warning["code"] for warning in document["warnings"]}
