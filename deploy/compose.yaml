# Three nodes on one machine, at 127.0.0.1:7401 to 7403. See docs/deployment.md.
name: quorlite

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  environment:
    QUORLITE_TOKEN: ${QUORLITE_TOKEN:?set it to a random secret}
    QUORLITE_READ_TOKEN: ${QUORLITE_READ_TOKEN:-}
    QUORLITE_CLUSTER_SECRET: ${QUORLITE_CLUSTER_SECRET:?set it to another random secret}
  healthcheck:
    test: [CMD, quorlite, status]
    interval: 10s
    start_period: 30s

services:
  n1:
    <<: *node
    command: node --config /etc/quorlite/cluster.toml --name n1 --dir /var/lib/quorlite
    ports: ["127.0.0.1:7401:7401"]
    volumes: ["n1:/var/lib/quorlite", "./cluster.toml:/etc/quorlite/cluster.toml:ro"]
  n2:
    <<: *node
    command: node --config /etc/quorlite/cluster.toml --name n2 --dir /var/lib/quorlite
    ports: ["127.0.0.1:7402:7401"]
    volumes: ["n2:/var/lib/quorlite", "./cluster.toml:/etc/quorlite/cluster.toml:ro"]
  n3:
    <<: *node
    command: node --config /etc/quorlite/cluster.toml --name n3 --dir /var/lib/quorlite
    ports: ["127.0.0.1:7403:7401"]
    volumes: ["n3:/var/lib/quorlite", "./cluster.toml:/etc/quorlite/cluster.toml:ro"]

volumes:
  n1:
  n2:
  n3:
