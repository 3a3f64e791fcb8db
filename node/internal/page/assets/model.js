// Works out, from the peers and the images, what would still start. Names are keys of Maps, never of objects.

import {compare} from './format.js';

// An image's standing, gravest first.
export const Standing = {missing: 0, noCopy: 1, lastCopy: 2, short: 3, safe: 4};

export const cannotStart = standing => standing <= Standing.noCopy;

export const toneOf = standing => cannotStart(standing) ? 'bad' : standing < Standing.safe ? 'warn' : 'good';

export const healthTone = health => health === 'ok' ? 'good' : health === 'failing' ? 'bad' : 'warn';

export const isGone = peer => peer.state === 'dead' || peer.state === 'left';

const namespacePrefix = 'namespace/';
const otherOwners = new Map([['cli', 'command line'], ['cli/pulling', 'a running pull'], ['retain', 'retained']]);

export const isNamespace = owner => owner.startsWith(namespacePrefix);

export function ownerName(owner) {
  if (isNamespace(owner)) return owner.slice(namespacePrefix.length);
  return otherOwners.get(owner) ?? owner;
}

export const zoneName = zone => zone || 'No zone';

// zonesOf returns [{name, peers}], all in order of name.
export function zonesOf(peers) {
  return [...Map.groupBy(peers.toSorted((a, b) => compare(a.name, b.name)), peer => peer.zone)]
    .map(([name, peers]) => ({name, peers}))
    .sort((a, b) => compare(a.name, b.name));
}

function standingOf(copies, wanted) {
  if (copies === 0) return Standing.noCopy;
  if (copies >= wanted) return Standing.safe;
  return copies === 1 ? Standing.lastCopy : Standing.short;
}

export function survey(peers, listed) {
  // The roster is fresher than the count of copies.
  const gone = new Set(peers.filter(isGone).map(peer => peer.name));
  const staying = peers.filter(peer => !isGone(peer) && peer.state !== 'draining' && peer.state !== 'incompatible').length;
  const images = listed.images.map(image => {
    const holders = image.holders.filter(name => !gone.has(name));
    return {...image, holders, owners: image.pinnedBy ?? [], standing: standingOf(holders.length, Math.min(image.wanted, staying))};
  });
  for (const {name, pinnedBy} of listed.missing ?? []) {
    images.push({name, digest: '', holders: [], size: 0, pinned: true, owners: pinnedBy, standing: Standing.missing});
  }

  const namespaces = new Map(), held = new Map();
  for (const image of images) {
    image.words = `${image.name} ${image.digest} ${image.owners.map(ownerName).join(' ')}`.toLowerCase();
    image.used = Date.parse(image.lastUsed) || 0;
    for (const owner of image.owners.filter(isNamespace)) {
      namespaces.set(owner, Math.min(namespaces.get(owner) ?? Standing.safe, image.standing));
    }
    for (const name of image.holders) held.set(name, (held.get(name) ?? 0) + 1);
  }
  images.sort((a, b) => compare(a.name, b.name));
  return {
    images, held, silent: listed.silent?.filter(name => !gone.has(name)) ?? [],
    atRisk: images.filter(image => image.standing < Standing.safe).sort((a, b) => a.standing - b.standing || b.pinned - a.pinned),
    namespaces: [...namespaces].map(([owner, standing]) => ({owner, standing})).sort((a, b) => a.standing - b.standing || compare(a.owner, b.owner)),
  };
}
