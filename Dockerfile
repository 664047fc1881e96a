# docker build -t replay .
# docker run --rm -v "$PWD:/work" --user "$(id -u)" --network host replay run chat.parquet --url http://localhost:8000 -o a.parquet

# The full image has make and a C compiler, which the faster wheel needs.
FROM python:3.12 AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE Makefile ./
COPY replay replay
RUN make wheel && python -m venv /opt/replay && /opt/replay/bin/pip install --no-cache-dir dist/*.whl

FROM python:3.12-slim
COPY --from=build /opt/replay /opt/replay
RUN useradd --uid 10001 --no-create-home replay && install -d -o replay /work
# The cache holds tokenizers, and results on their way to an object store. Any user may write under /tmp.
ENV PATH=/opt/replay/bin:$PATH XDG_CACHE_HOME=/tmp/cache
USER 10001
WORKDIR /work
ENTRYPOINT ["replay"]
CMD ["--help"]
