// npm install, then: node openfeature.mjs http://127.0.0.1:8000
import { OFREPProvider } from "@openfeature/ofrep-provider";
import { OpenFeature } from "@openfeature/server-sdk";

const baseUrl = process.argv[2];
await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl }));

// Send the attributes that your policy learned from.
const context = { targetingKey: "user-1", user_plan: "pro", user_age: 30 };
const flag = await OpenFeature.getClient().getStringDetails("prompt", "Be helpful.", context);
const id = flag.flagMetadata.id;
console.log(JSON.stringify({ prompt: flag.value, id }));

// Call the LLM with flag.value. There is no id if the server was out of reach and the default was used.
if (id) {
  await fetch(`${baseUrl}/feedback`, { method: "POST", body: JSON.stringify({ id, reward: 1 }) });
}
