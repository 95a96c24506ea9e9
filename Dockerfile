# An image that runs the `tfrl` command. docs/how-to/serve.md shows how to serve a model with it.
FROM python:3.11-slim

# Add `gpu` to these for an NVIDIA card.
ARG EXTRAS=pretrained,serve
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[${EXTRAS}]"

RUN useradd --create-home tfrl
USER tfrl
WORKDIR /home/tfrl
EXPOSE 50050 8080
ENTRYPOINT ["tfrl"]
