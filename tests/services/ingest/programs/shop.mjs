// The work of shop.py with Vercel's AI SDK. It runs in docs/examples/node, which has the packages.
import { createOpenAI } from "@ai-sdk/openai";
import { SpanKind } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { embed, generateText, streamText } from "ai";

const provider = new NodeTracerProvider({ spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())] });
provider.register();
const openai = createOpenAI({ baseURL: process.env.PROVIDER_URL, apiKey: "fake-key" });
const prompt = process.env.PROMPT;

let userId;
const telemetry = () => ({ experimental_telemetry: { isEnabled: true, metadata: { userId } } });
const options = (model, maxRetries = 0) => ({ model: openai.chat(model), prompt, maxRetries, onError() {}, ...telemetry() });
const chat = (model, retries) => generateText(options(model, retries));
const stream = (model) => streamText(options(model)).consumeStream();

const requests = {
  served: () => chat("good"),
  streamed: () => stream("good"),
  wrapped: () => chat("broke"),
  retried: () => chat("flaky", 1),
  "bare 404": () => chat("lost"),
  "in a stream": () => stream("broke"),
  "late in a stream": () => stream("cut"),
  fallback: () => chat("broke").catch(() => chat("good")),
  quoted: () => chat("parrot"),
  "after an embedding": () =>
    embed({ model: openai.embedding("embedder"), value: prompt, ...telemetry() }).then(() => stream("broke")),
};
for (const [name, answer] of Object.entries(requests)) {
  userId = `ai/${name}`;
  await provider.getTracer("shop").startActiveSpan("POST", { kind: SpanKind.SERVER }, async (span) => {
    span.setAttribute("http.response.status_code", await answer().then(() => 200, () => 502)).end();
  });
}
userId = "ai/only a call";
await chat("broke").catch(() => {});
await provider.shutdown();
