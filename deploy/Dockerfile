# From the repository's root: docker build -f deploy/Dockerfile -t quorlite .
FROM python:3.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/quorlite && /opt/quorlite/bin/pip install --no-cache-dir /source

FROM python:3.11-slim-bookworm
COPY --from=build /opt/quorlite /opt/quorlite
ENV PATH=/opt/quorlite/bin:$PATH
RUN useradd --system --uid 7401 quorlite && install -d -m 700 -o quorlite /var/lib/quorlite
USER quorlite
VOLUME /var/lib/quorlite
EXPOSE 7401 7501
ENTRYPOINT ["quorlite"]
CMD ["--help"]
