"""Keeps vLLM on loopback: it would post usage statistics, and probe a public address."""

LOOPBACK = dict(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)
