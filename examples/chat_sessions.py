"""One session for each chat: its key finds it again on every turn."""

from kernelpool import Pool


def run_python(pool: Pool, chat_id: str, code: str) -> str:
    """The tool that an agent calls. A lease with a key outlasts the `with`."""
    with pool.lease(chat_id) as session:
        return session.run(code).to_text()


# A chat that is silent for ten minutes gives its sandbox up.
with Pool(warm=1, preload=(), idle_timeout=600) as pool:
    run_python(pool, "ada", "basket = ['tea']")
    run_python(pool, "ada", "basket.append('scones')")
    print("ada:", run_python(pool, "ada", "basket"))
    print("ben:", run_python(pool, "ben", "'basket' in globals()"))

    pool.lease("ada").close()  # when a chat is over
    print("open:", [session.key for session in pool.sessions()])
