"""OpenFeature's remote evaluation protocol (OFREP). The prompt is a string flag, under any name."""

import hashlib
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from offline_prompts_learners.product.server.messages import answer, documented, parsed
from offline_prompts_learners.product.server.service import Service

_FLAG = "prompt"  # Its name where a client asks for all flags.
_VARIANT_CHARACTERS = 60


class Evaluate(BaseModel):
    context: dict[str, Any] = Field({}, description="`targetingKey`, `allowed`, and the attributes.")


class Evaluated(BaseModel):
    key: str
    value: str = Field(description="The prompt.")
    reason: str
    variant: str = Field(description="The start of the prompt.")
    metadata: dict[str, str | float] = Field(description="The decision's `id`, `propensity` and `version`.")


class AllFlags(BaseModel):
    flags: list[Evaluated]


class Failure(BaseModel):
    key: str
    errorCode: str
    errorDetails: str


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/ofrep/v1/evaluate", tags=["OpenFeature"])
    settings = documented(Evaluate, 400, 413, 503, fault=Failure)

    @router.post("/flags/{key}", response_model=Evaluated, **settings)
    async def evaluate_flag(key: str, request: Request) -> Response:
        """As /choose."""
        try:
            return answer(await _evaluated(service, key, await parsed(request, Evaluate)))
        except (HTTPException, ValueError, OSError) as error:
            return _failure(key, error)

    @router.post("/flags", response_model=AllFlags, **settings)
    async def evaluate_all_flags(request: Request) -> Response:
        """For clients that poll. While their context and the policy stay the same, no new decision is made."""
        try:
            asked = await parsed(request, Evaluate)
            state = to_json([service.watcher.decider.version, asked.context])
            tag = {"ETag": f'"{hashlib.blake2b(state, digest_size=16).hexdigest()}"'}
            if request.headers.get("If-None-Match") == tag["ETag"]:
                return Response(status_code=304, headers=tag)
            return answer({"flags": [await _evaluated(service, _FLAG, asked)]}, headers=tag)
        except (HTTPException, ValueError, OSError) as error:
            return _failure(_FLAG, error)

    return router


async def _evaluated(service: Service, flag: str, asked: Evaluate) -> dict[str, Any]:
    attributes = dict(asked.context)
    key = attributes.pop("targetingKey", None)
    allowed = attributes.pop("allowed") if isinstance(attributes.get("allowed"), list) else None
    decision = await service.choose(attributes, key, allowed)
    return {
        "key": flag,
        "value": decision["prompt"],
        "reason": "SPLIT",
        "variant": decision["prompt"][:_VARIANT_CHARACTERS],
        "metadata": {name: decision[name] for name in ("id", "propensity", "version")},
    }


def _failure(flag: str, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status = 413 if error.status_code == 413 else 400
        code = "PARSE_ERROR"
        details = error.detail
    elif isinstance(error, OSError):
        status = 503
        code = "GENERAL"
        details = str(error)
    else:
        status = 400
        code = "INVALID_CONTEXT"
        details = str(error)
    return answer({"key": flag, "errorCode": code, "errorDetails": details}, status)
