"""A chosen prompt around a call to any OpenAI-compatible server: python around_openai.py MODEL [ADDRESS]

The client reads OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import json
import sys
import time
import urllib.request

from openai import OpenAI

MODEL = sys.argv[1]
ADDRESS = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000"
llm = OpenAI()


def post(path, body):
    with urllib.request.urlopen(ADDRESS + path, json.dumps(body).encode(), timeout=1) as response:
        return json.load(response)


def answer(user_id, attributes, question):
    """The reply, and the id that the user's thumb should be sent with."""
    decision = post("/choose", {"attributes": attributes, "key": user_id})
    messages = [{"role": "system", "content": decision["prompt"]}, {"role": "user", "content": question}]
    started = time.perf_counter()
    reply = llm.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content
    post("/feedback", {"id": decision["id"], "sentence": reply, "metrics": {"latency": time.perf_counter() - started}})
    return reply, decision["id"]


reply, decision_id = answer("user-1", {"plan": "pro"}, "How do I reset my password?")
print(reply)
post("/feedback", {"id": decision_id, "reward": 1})  # Whenever the thumb comes, and to any replica.
