"""Plays a product's users against `offline-prompts serve`: python users.py REQUESTS [URL]

Free users like short answers, and paying ones like steps. Half of the answers get a thumb.
"""

import http.client
import json
import random
import sys

LIKED = {"free": "Be brief.", "pro": "Explain step by step."}
server = http.client.HTTPConnection(sys.argv[2].removeprefix("http://") if len(sys.argv) > 2 else "127.0.0.1:8000")
rng = random.Random(sys.argv[1])


def post(path, body):
    server.request("POST", path, json.dumps(body))
    return json.load(server.getresponse())


for _ in range(int(sys.argv[1])):
    user = rng.randrange(5000)
    plan = "pro" if user % 3 == 0 else "free"
    decision = post("/choose", {"attributes": {"plan": plan}, "key": f"user-{user}"})
    rates = rng.random() < 0.5
    thumb = rng.random() < (0.75 if decision["prompt"] == LIKED[plan] else 0.45)
    if rates:
        post("/feedback", {"id": decision["id"], "reward": int(thumb)})
