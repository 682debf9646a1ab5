// Passes chat requests on, with the caller's own key, to a provider or to a gateway.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { SpanKind } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";

type Failure = { code: string; message: string; action: string | null; url?: string; request_id: string };
type Outcome = { status: number; body: string; failure?: Failure; detail?: string; requestId?: string | null };

const CODES = ["allowance_exhausted", "key_invalid", "subscription_inactive", "rate_limited",
  "upstream_unavailable", "bad_request"];

const provider = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "relay" }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});

async function call(body: string, authorization: string, attempt = 0): Promise<Outcome> {
  const response = await fetch(`${process.env.GATEWAY_URL}/chat/completions`, {
    method: "POST",
    headers: { authorization, "content-type": "application/json" },
    body,
  });
  const requestId = response.headers.get("x-request-id");
  const outcome: Outcome = { status: response.status, body: await response.text(), requestId };
  if (response.ok) return outcome;
  // tellwhy's envelope is carried as it is. Any other error is left for the inspector to diagnose.
  const error = errorIn(outcome.body);
  if (error && CODES.includes(error.code) && error.request_id) outcome.failure = error;
  else outcome.detail = error?.message ?? outcome.body.slice(0, 500);
  // The gateway knows whether a retry can help. A 503 from a dead upstream key cannot.
  if (response.headers.get("x-should-retry") !== "true" || attempt === 2) return outcome;
  await sleep(1000 * Number(response.headers.get("retry-after") ?? 2 ** attempt / 2));
  return call(body, authorization, attempt + 1);
}

function errorIn(body: string): Failure | undefined {
  try {
    return JSON.parse(body).error;
  } catch {
    return undefined;
  }
}

function unreachable(): Outcome {
  const failure = { code: "upstream_unavailable", message: "We cannot reach the model.",
    action: "Try again shortly.", request_id: randomUUID() };
  return { status: 503, body: JSON.stringify({ error: failure }), failure };
}

function sentence({ message, action, url, request_id }: Failure): string {
  return [message, action && `— ${action}`, url, `(req ${request_id})`].filter(Boolean).join(" ");
}

const server = createServer(async (request, response) => {
  const span = provider.getTracer("relay").startSpan("POST /chat", { kind: SpanKind.SERVER });
  const { status, body, failure, detail, requestId } = await text(request)
    .then((sent) => call(sent, request.headers.authorization ?? ""))
    .catch(unreachable);
  span.setAttributes({
    "http.response.status_code": status,
    // Take this from your own sign-in. A caller can put anything in a header.
    "tellwhy.account_id": request.headers["x-account-id"],
    "tellwhy.request_id": failure?.request_id ?? requestId ?? undefined,
    "tellwhy.error.code": failure?.code,
    "tellwhy.error.sentence": failure && sentence(failure),
    "tellwhy.error.detail": detail,
  });
  response.writeHead(status, { "content-type": "application/json" }).end(body);
  span.end();
});

server.listen(Number(process.env.PORT ?? 3000), "127.0.0.1", () => console.log("Listening."));
process.on("SIGTERM", () => provider.shutdown().finally(() => process.exit()));
