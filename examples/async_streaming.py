"""Two conversations at once on asyncio, with their output as it is printed."""

import asyncio

from kernelpool import AsyncPool

COUNTDOWN = """
import time
for number in (3, 2, 1):
    print(number)
    time.sleep(0.2)
"lift-off"
"""


async def converse(pool: AsyncPool, name: str) -> None:
    def show(output: dict) -> None:
        # Outputs have nbformat's shapes. A piece of a stream need not be a whole line.
        if output["output_type"] == "stream":
            for word in output["text"].split():
                print(f"{name}: {word}")

    async with pool.lease() as session:
        result = await session.run(COUNTDOWN, on_output=show)
    print(f"{name}: {result.value}")


async def main() -> None:
    async with AsyncPool(warm=2, preload=()) as pool:
        await asyncio.gather(converse(pool, "ada"), converse(pool, "ben"))


asyncio.run(main())
