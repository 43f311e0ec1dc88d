"""A client of `onlyne-swarm mcp`, built on the official MCP SDK."""

import json
from contextlib import asynccontextmanager

from mcp import ClientSession, StdioServerParameters, stdio_client


class McpClient:
    def __init__(self, session, tools):
        self.tools = {tool.name: tool for tool in tools}
        self._session = session

    async def call_tool(self, name, **arguments):
        """Return the result of a call that must succeed, parsed if it is JSON."""
        result = await self._session.call_tool(name, arguments)
        text = result.content[0].text
        assert not result.is_error, text
        return json.loads(text) if text.startswith(("{", "[")) else text

    async def call_tool_expecting_error(self, name, **arguments):
        """Return the error message of a call that must fail."""
        result = await self._session.call_tool(name, arguments)
        text = result.content[0].text
        assert result.is_error, text
        return text


@asynccontextmanager
async def connect_mcp(swarm, **env):
    """Start the MCP server of `swarm` with the additional variables `env`, and yield a client."""
    program, *arguments = swarm.command
    server = StdioServerParameters(
        command=program, args=[*arguments, "mcp"], env=swarm.env | env, cwd=swarm.root
    )
    with open(swarm.base / "stderr", "a") as stderr:
        async with stdio_client(server, stderr) as streams, ClientSession(*streams) as session:
            await session.initialize()
            yield McpClient(session, (await session.list_tools()).tools)
