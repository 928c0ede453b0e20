// An independent OPC UA server, based on node-opcua. It accepts only encrypted sessions of a known user, from a client
// whose certificate is in its trust list. Usage: node server.js PORT DIRECTORY NAME...
// Each line on stdin is a JSON object of tag values to set. The response on stdout has the values of the output tags.
import { createInterface } from "node:readline";
import {
  DataType,
  MessageSecurityMode,
  OPCUACertificateManager,
  OPCUAServer,
  SecurityPolicy,
  StatusCodes,
} from "node-opcua";

const [port, directory, ...numericTags] = process.argv.slice(2);
const createCertificateManager = (name) => new OPCUACertificateManager({ rootFolder: `${directory}/${name}` });
const server = new OPCUAServer({
  port: Number(port),
  host: "127.0.0.1",
  hostname: "127.0.0.1",
  serverCertificateManager: createCertificateManager("server"),
  userCertificateManager: createCertificateManager("users"),
  securityModes: [MessageSecurityMode.SignAndEncrypt],
  securityPolicies: [SecurityPolicy.Basic256Sha256, SecurityPolicy.Aes256_Sha256_RsaPss],
  allowAnonymous: false,
  userManager: { isValidUser: (user, password) => user === "sensor" && password === "opc-secret-word" },
  serverCapabilities: { operationLimits: { maxNodesPerRead: 5, maxNodesPerWrite: 2 } },
});
await server.initialize();

const addressSpace = server.engine.addressSpace;
const namespace = addressSpace.registerNamespace("urn:test");
const inputs = { batch: "String", ...Object.fromEntries(numericTags.map((name) => [name, "Double"])) };
const outputs = { x: "Float", x_low: "Double", x_high: "Double", x_quality: "Byte", heartbeat: "UInt16" };
const tags = {};
for (const [name, dataType] of Object.entries({ ...inputs, ...outputs })) {
  const access = name in outputs ? "CurrentRead | CurrentWrite" : "CurrentRead";
  tags[name] = namespace.addVariable({
    organizedBy: addressSpace.rootFolder.objects,
    nodeId: `s=F1.${name}`,
    browseName: name,
    dataType,
    accessLevel: access,
    userAccessLevel: access,
  });
  if (name in outputs) tags[name].setValueFromSource({ dataType: DataType[dataType], value: 0 });
  // As on many servers, text has no history.
  else if (dataType === "Double") addressSpace.installHistoricalDataNode(tags[name], { maxOnlineValues: 10_000 });
}
await server.start();
console.log(JSON.stringify({ certificate: server.certificateFile }));

for await (const line of createInterface({ input: process.stdin })) {
  const { timestamp, values } = JSON.parse(line);
  for (const [name, value] of Object.entries(values)) {
    const status = value === null ? StatusCodes.UncertainLastUsableValue : StatusCodes.Good;
    tags[name].setValueFromSource({ dataType: DataType[inputs[name]], value: value ?? 7 }, status, new Date(timestamp * 1000));
  }
  await new Promise(setImmediate);
  const outputValues = Object.keys(outputs).map((name) => [name, tags[name].readValue().value.value]);
  console.log(JSON.stringify(Object.fromEntries(outputValues)));
}
process.exit();
