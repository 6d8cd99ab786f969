"""The vendors' own clients, pointed at a test server."""

import anthropic
import openai
from support.server import Server


def openai_client(server: Server, key: str = "unused") -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server: Server, key: str = "unused") -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
    )
