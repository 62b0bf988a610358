FROM python:3.14-slim AS build
WORKDIR /src
ENV TIKTOKEN_CACHE_DIR=/opt/pleat/tiktoken
# The libraries and the vocabulary come first, so that an edit of the source reuses their layers.
COPY pyproject.toml config/constraints.txt ./
RUN python -m venv /opt/pleat
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['postgres'], *project['optional-dependencies']['otel'], sep='\n')" >requirements.txt
RUN /opt/pleat/bin/pip install --quiet --no-cache-dir --constraint constraints.txt --requirement requirements.txt
RUN /opt/pleat/bin/python -c "import tiktoken; tiktoken.get_encoding('o200k_base')"
COPY README.md LICENSE ./
COPY proxy proxy
RUN /opt/pleat/bin/pip install --quiet --no-cache-dir --no-deps .

FROM python:3.14-slim
RUN useradd --uid 10001 --no-create-home pleat && install -d -o pleat -m 700 /data
COPY --from=build /opt/pleat /opt/pleat
# Beyond loopback, the dashboard, API and metrics stay off until PLEAT_ADMIN_TOKEN is set.
ENV PATH=/opt/pleat/bin:$PATH \
    TIKTOKEN_CACHE_DIR=/opt/pleat/tiktoken \
    PLEAT_DOWNLOAD_VOCABULARY=false \
    PLEAT_DATA_DIR=/data \
    PLEAT_HOST=0.0.0.0 \
    PLEAT_PORT=8787
USER 10001
VOLUME /data
EXPOSE 8787
HEALTHCHECK --interval=30s --timeout=5s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['PLEAT_PORT'])); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["pleat"]
CMD ["serve"]
